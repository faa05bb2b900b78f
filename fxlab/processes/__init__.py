"""Throwaway processes.

runner.py starts the jobs of jobs.py on an interpreter that interpreters.py finds, and fork_server.py forks a
child for each. usage.py measures their memory.
"""
