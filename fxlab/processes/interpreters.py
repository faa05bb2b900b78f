"""Find the Python that has a given torch, building a cached environment with uv if need be."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import FxlabError
from ..paths import cache
from ..results.showing import say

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
    if torch is None or (version := full_version(torch)) == _installed_torch():
        return sys.executable
    return str(_environment(version))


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
    import filelock  # torch brings it

    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(f"{folder}.lock", timeout=BUILD_SECONDS):
            if not (complete.exists() and python.exists()):
                _build(version, folder, python)
                complete.touch()
    except filelock.Timeout:
        raise FxlabError(f"another fxlab has been installing torch {version} for an hour") from None
    return python


def _build(version: str, folder: Path, python: Path) -> None:
    say(f"building an environment for torch {version} in {folder}")
    say("this happens once, and takes several gigabytes of download and disk")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        _uv(version, "venv", "--python", sys.executable, folder)
        _uv(version, "pip", "install", "--compile-bytecode", "--python", python, f"torch=={version}", "numpy")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _uv(version: str, *arguments: str | Path) -> None:
    uv = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if uv is None:
        raise FxlabError(
            "another torch version needs uv (pip install uv); or name an interpreter with --python"
        )
    try:
        subprocess.run([uv, *arguments], capture_output=True, text=True, timeout=BUILD_SECONDS, check=True)
    except subprocess.TimeoutExpired as error:
        raise FxlabError(f"installing torch {version} took more than an hour") from error
    except subprocess.CalledProcessError as error:
        said = " ".join(error.stderr.split())
        if re.search(r"(?i)failed to (fetch|download)|network|connect|dns error", said):
            cause = "the package index cannot be reached; check the network"
        elif "no version of torch" in said:
            cause = "there is no such release"
        else:
            cause = "uv failed"
        raise FxlabError(f"cannot install torch {version}: {cause}.\n{error.stderr.strip()}") from None
