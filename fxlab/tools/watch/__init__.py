"""The watcher: inside a job's process, hear what goes wrong between its threads, and who caused it.

listeners.py attaches it to torch, and each other detector has a file. They report to watcher.py, which keeps
its findings in a file through record.py. `fxlab check` adds compile_holds.py, to force threads to overlap.
Torch is patched for the whole process, so each of these files keeps its state in the module.
"""
