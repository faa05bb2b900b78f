"""What the notebooks are written with. It changes with them, and is not part of the public interface."""
