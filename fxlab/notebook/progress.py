"""A line that shows that a slow cell is working, and that goes when the cell ends."""

from __future__ import annotations

import threading
import time
from typing import Any

from IPython.display import display

QUIET_SECONDS = 2


class Progress:
    def __init__(self, shell: Any) -> None:
        self.shell, self._over = shell, threading.Event()
        self._ticker: threading.Thread | None = None
        shell.events.register("pre_run_cell", self.begin)
        shell.events.register("post_run_cell", self.end)
        self.begin()

    def begin(self, _: object = None) -> None:
        # Only a front end that has a person at it offers to take input. Papermill's does not.
        if getattr(getattr(self.shell, "kernel", None), "_allow_stdin", False):
            self._over.clear()
            self._ticker = threading.Thread(target=self._tick, daemon=True)
            self._ticker.start()

    def end(self, _: object = None) -> None:
        self._over.set()
        if self._ticker:
            self._ticker.join(10)

    def _tick(self) -> None:
        start, line = time.monotonic(), None
        while not self._over.wait(1 if line else QUIET_SECONDS):
            text = {"text/plain": f"Running for {time.monotonic() - start:.0f} s ..."}
            if line:
                line.update(text, raw=True)
            else:
                line = display(text, raw=True, display_id=True)
        if line:
            self.shell.display_pub.publish({}, transient={"display_id": line.display_id}, update=True)
