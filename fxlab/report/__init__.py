"""Run the notebooks, and turn them into pages that can be mailed."""
