"""One file for each name in status(). Each has an apply(edits), and none imports another."""
