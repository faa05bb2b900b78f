"""`fxlab check`: run a job under the watcher, without and with the guard, and judge what was seen.

runs.py starts the job, verdicts.py judges it, and display.py and page.py show the result.
"""
