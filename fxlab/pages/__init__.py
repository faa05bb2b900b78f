"""The HTML that reports, checks and notebooks share."""
