"""Find the stored results of slow experiments."""

import os
from pathlib import Path

from ..errors import FxlabError
from ..paths import shipped
from ..results import Results, load

RECORDINGS_VARIABLE = "FXLAB_RECORDINGS"  # a folder of GPU recordings that is searched before the shipped one


def file_name(name: str, device: str) -> str:
    return f"{name}{'-cuda' * (device == 'cuda')}.json"


def recording(name: str) -> Results:
    """Return the shipped CPU recording of the slow experiment `name`, such as "versions"."""
    return load(shipped("data") / "results" / file_name(name, "cpu"))


def gpu_recording(name: str) -> Results | None:
    """Return a GPU's recording of the slow experiment `name`, or None if nobody has made one."""
    folders = [os.environ.get(RECORDINGS_VARIABLE), shipped("data") / "results"]
    paths = [Path(folder, file_name(name, "cuda")) for folder in folders if folder]
    if (path := next(filter(Path.exists, paths), None)) is None:
        return None
    found = load(path)
    if not found.environment.get("gpus") or not any(result.get("device") == "cuda" for result in found):
        raise FxlabError(f"{path} is named as a GPU's recording, but nothing in it ran on a GPU")
    return found
