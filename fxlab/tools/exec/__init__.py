"""`fxlab exec`: run a job unedited, with the guard or the watcher in each of its Pythons."""
