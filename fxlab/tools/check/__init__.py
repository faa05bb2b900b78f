"""`fxlab check` and `fxlab exec`: the user's own job, guarded, watched or checked.

runs.py starts the job, verdicts.py judges it, and wording.py, display.py and page.py show the result.
launcher.py and the rest run inside the job, and need only torch and the standard library.
"""
