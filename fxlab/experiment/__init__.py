"""What callers use: run, matrix and bench. Nothing here runs in the child."""
