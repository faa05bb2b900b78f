"""`fxlab check`: run a job under the watcher, without and with the guard, and judge what was seen.

runs.py starts the job, and verdicts.py and advice.py judge it. text.py and page.py show the result, and
sending.py chooses what of it a page may hold.
"""
