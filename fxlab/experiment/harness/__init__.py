"""Forced pauses inside a throwaway process.

child.py applies the remedy. gates.py, stage.py and crew.py start the threads and pause them.
"""
