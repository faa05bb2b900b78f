"""Throwaway processes, and forced pauses inside them.

In the caller, runner.py starts jobs.py's jobs on an interpreter that interpreters.py finds. fork_server.py
forks a child for each job. In the child, child.py applies the remedy, and gates.py, stage.py and crew.py
start the threads and pause them.
"""
