"""The investigation's experiments. The files here run in the caller; the folders run in a child process."""
