"""The watcher, which runs inside a job and notes what its threads do to each other. It needs only torch."""
