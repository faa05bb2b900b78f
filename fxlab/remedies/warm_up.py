"""Compile the first shape in the training process, before the threads start."""

WARM = "process"
