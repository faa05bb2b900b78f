"""Fill the disk cache beforehand, from a separate one-thread process that sees the first shape."""

WARM = "cache"
