"""Find the Python that has a given torch, building a cached environment with uv if need be."""

from __future__ import annotations

import fcntl
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from ..errors import FxlabError
from ..paths import cache

BUILD_SECONDS = 3600
OLDEST_TORCH = (2, 11)


def find_python(torch: str | None, python: str | os.PathLike[str] | None) -> str:
    if torch is not None and python is not None:
        raise FxlabError("give a torch version or a Python interpreter, not both")
    if python is not None:
        found = shutil.which(os.path.expanduser(python))
        if found is None:
            raise FxlabError(f"python: {os.fspath(python)!r} is not an executable file")
        return os.path.abspath(found)  # not resolved: a virtual environment is known by its link
    version = full_version(torch)
    return sys.executable if version == _installed_torch() else str(_environment(version))


def full_version(torch: object) -> str:
    match = re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", torch) if isinstance(torch, str) else None
    if match is None:
        raise FxlabError(f"a torch version is text with three parts, such as '2.13.0', not {torch!r}")
    if (int(match[1]), int(match[2])) < OLDEST_TORCH:
        raise FxlabError(f"fxlab needs torch 2.11 or later, not {torch}")
    return f"{match[1]}.{match[2]}{match[3] or '.0'}"


def _installed_torch() -> str | None:
    try:
        return importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def _environment(version: str) -> Path:
    folder = cache() / "envs" / f"torch-{version}-py{sys.version_info.major}.{sys.version_info.minor}"
    python, complete = folder / "bin" / "python", folder / "complete"
    if complete.exists() and python.exists():
        return python
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name}.lock").open("w") as lock:
        _wait_for(lock.fileno(), version)
        if not (complete.exists() and python.exists()):
            print(f"fxlab: building an environment for torch {version} in {folder}", file=sys.stderr)
            print(
                "fxlab: this happens once, and takes several gigabytes of download and disk", file=sys.stderr
            )
            try:
                shutil.rmtree(folder, ignore_errors=True)
                _uv(version, "venv", "--python", sys.executable, str(folder))
                _uv(
                    version,
                    "pip",
                    "install",
                    "--compile-bytecode",
                    "--python",
                    str(python),
                    f"torch=={version}",
                    "numpy",
                )
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            complete.touch()
    return python


def _wait_for(lock: int, version: str) -> None:
    deadline = time.monotonic() + BUILD_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(1)
    raise FxlabError(f"another fxlab has been building the environment for torch {version} for an hour")


def _uv(version: str, *arguments: str) -> None:
    uv = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if uv is None:
        raise FxlabError(
            "another torch version needs uv (pip install uv); or name an interpreter with --python"
        )
    try:
        done = subprocess.run([uv, *arguments], capture_output=True, text=True, timeout=BUILD_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise FxlabError(f"installing torch {version} took more than an hour") from error
    if done.returncode == 0:
        return
    said = " ".join(done.stderr.split())
    if re.search(r"(?i)failed to (fetch|download)|network|connect|dns error", said):
        cause = "the package index cannot be reached; check the network"
    elif "no version of torch" in said:
        cause = "there is no such release"
    else:
        cause = "uv failed"
    raise FxlabError(f"cannot install torch {version}: {cause}.\n{done.stderr.strip()}")
