"""What several patches need. A service with hooks of its own has an apply(edits), which runs once."""
