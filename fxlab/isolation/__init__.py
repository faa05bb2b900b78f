"""Throwaway processes: finding an interpreter, the fork server, and the jobs that it runs."""
