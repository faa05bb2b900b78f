"""Run one notebook through papermill, and keep whatever it produced, even if it failed."""

from __future__ import annotations

import errno
import logging
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from traitlets.config import Config

from ..results.outcomes import summary
from ..results.privacy import scrub
from .sharing import share_notebook

CELL_SECONDS = 4 * 3600


@dataclass
class Executed:
    name: str
    notebook: Any
    error: str | None
    seconds: float = 0

    @property
    def title(self) -> str:
        return self._opening()[0] or self.name

    @property
    def answer(self) -> str:
        """The first paragraph, as Markdown."""
        return self._opening()[1]

    @property
    def prose(self) -> str:
        return "\n\n".join(cell.source for cell in self.notebook.cells if cell.cell_type == "markdown")

    def _opening(self) -> tuple[str, str]:
        heading, _, rest = f"\n{self.prose}".partition("\n# ")[2].partition("\n")
        return heading, rest.strip().partition("\n\n")[0]


def execute(path: Path, parameters: dict[str, str], folder: Path, progress_bar: bool) -> Executed:
    output, error, start = folder / path.name, None, time.monotonic()
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # a failure is reported once, by the caller
    # Private, unlike a TCP port. A socket's path may have only 107 bytes, so TMPDIR may be too long for it.
    sockets = tempfile.TemporaryDirectory(prefix="fxlab-kernel-", dir="/tmp")
    # Papermill takes braces in a path for parameters, unless they are doubled.
    paths = [str(file).replace("{", "{{").replace("}", "}}") for file in (path, output)]
    try:
        papermill.execute_notebook(
            *paths,
            parameters,
            kernel_name="python3",
            progress_bar={"desc": path.stem, "leave": False} if progress_bar else False,
            execution_timeout=CELL_SECONDS,
            extra_arguments=["--log-level=CRITICAL"],  # or a normal shutdown can log an interrupt as an error
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets.name}/kernel"}),
        )
    except papermill.PapermillExecutionError as failure:
        error = f"{failure.ename}: {failure.evalue}"
    except Exception as failure:  # a dead kernel, or a file that is no notebook
        if getattr(failure, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # the disk is full, which is not this notebook's fault
        error = summary(failure)
    finally:
        sockets.cleanup()
    notebook = nbformat.read(output, 4) if output.exists() else nbformat.v4.new_notebook()
    output.unlink(missing_ok=True)
    notebook.cells = [
        cell for cell in notebook.cells if "papermill-error-cell-tag" not in cell.metadata.get("tags", [])
    ]
    error = error or _unfinished(notebook)
    share_notebook(notebook)
    return Executed(path.stem, notebook, scrub(error, every_path=True), time.monotonic() - start)


def _unfinished(notebook: Any) -> str | None:
    """Papermill counts sys.exit(0) as success, and it swallows Ctrl-C."""
    for cell in notebook.cells:
        if any(output.output_type == "error" for output in cell.get("outputs", [])):
            return "the notebook exited before its last cell"
        if cell.metadata.get("papermill", {}).get("status") != "completed":
            raise KeyboardInterrupt
    return None
