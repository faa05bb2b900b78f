"""What `_guard` stands for in an edit: `_guard.take_turns.patcher` is that function of take_turns.py.

Each edited module gets one global that refers to this module, and each file of the guard becomes an attribute
here once it is loaded. Both stay after uninstall(), so that a frame which is running edited code can finish.
"""
