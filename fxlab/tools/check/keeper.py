"""The process that starts a checked job, and outlives it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from ...files import write_atomically


def keep(command: list[str], variables: dict[str, str], folder: str) -> None:
    """Run `fxlab` with the words `command` and these extra `variables`, in `folder`, and note its status.

    The job's process group is killed when this process ends. So it stays until it is killed itself, and the
    workers of a launcher that has exited can finish saving.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it, and the job would too
    job = subprocess.Popen([sys.executable, "-m", "fxlab", *command], env=os.environ | variables, cwd=folder)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    write_atomically(Path(os.environ["FXLAB_SCRATCH"], "exit"), str(job.wait()))
    signal.pause()
