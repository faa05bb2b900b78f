"""Names that users' copies of the notebooks import from here."""

from ..experiment.catalogue import ACTIVITIES, CONTENDERS, SLOW, hunt_with
from ..experiment.recordings import gpu_recording, recording
from ..hazards import NEEDED_FOR

__all__ = ["ACTIVITIES", "CONTENDERS", "NEEDED_FOR", "SLOW", "gpu_recording", "hunt_with", "recording"]
