"""Imported as fxlab.notebook.slow. `python -m fxlab.notebook.slow NAME` is the same as `make record`."""

import sys

from fxlab.experiment.catalogue import ACTIVITIES, SLOW, hunt_with
from fxlab.experiment.hazards import NEEDED_FOR
from fxlab.experiment.recorder import replace_shipped
from fxlab.experiment.recordings import gpu_recording, recording
from fxlab.notebook.older.benchmarks import CONTENDERS

__all__ = ["ACTIVITIES", "CONTENDERS", "NEEDED_FOR", "SLOW", "gpu_recording", "hunt_with", "recording"]

if __name__ == "__main__":
    sys.exit(replace_shipped(sys.argv[1:]))
