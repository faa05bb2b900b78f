"""The `lab` object of every notebook: it runs experiments or shows their recordings, and hands them on."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Any

from IPython.display import display

from .. import plots
from ..experiment import catalogue
from ..experiment.shipped_results import gpu_recording, recording
from ..experiment.workbench import Workbench
from ..pages.notes import note
from ..results import RESULTS_VARIABLE, Result, Results
from . import cells, parameters
from .claims import PROSE_TORCH, Claims
from .tables import table

GPU_COLUMNS = ("arm", "threads", "device", "outcome", "survivors", "output_error", "gradient_error", "detail")


class Lab(Workbench, Claims):
    def __init__(self, profile: str, device: str, torch_version: str, python: str, **own: str | Path) -> None:
        parameters.validate(
            {"profile": profile, "device": device, "torch_version": torch_version, "python": python, **own}
        )
        cells.follow(self._keep_finished)
        super().__init__(profile, device, torch_version or None, python or None)
        self.full, self.finished = profile == "full", self.gather([])

    def _keep_finished(self, results: list[Result]) -> None:
        self.finished = self.gather(results)

    def _done(self, results: Any) -> Any:
        for result in results if isinstance(results, list) else [results]:
            cells.add(result)
        return results

    def _repr_html_(self) -> str:
        text = self.gather([{"device": self.device}]).provenance
        text += f"; profile {self.profile}; run on {date.today()}."
        if self.torch != PROSE_TORCH:
            text += f" The text describes torch {PROSE_TORCH}; the outputs are what torch {self.torch} did."
        return f"<p><i>{html.escape(text)}</i></p>"

    def keep(self, name: str, results: Iterable[dict[str, Any]]) -> Results:
        """Hand `results` to the report, as NAME.json and NAME.csv: keep("mine", [lab.run("rng-rewind")])."""
        kept = results if isinstance(results, Results) else self.gather(results)
        if folder := os.environ.get(RESULTS_VARIABLE):
            kept.header["recorded"] = kept.recorded
            kept.save(Path(folder) / f"{name}.json")
        return kept

    def recorded(self, name: str) -> Results:
        """Return the recording of the slow experiment `name`, and say its origin: recorded("census")."""
        results = recording(name)
        self.on_gpu(name, say_if_absent=False)
        note(f"{results.provenance}. To repeat it: `fxlab record {name} --device cpu`")
        return self.keep(f"recorded-{name}", results)

    def on_gpu(self, name: str, title: str | None = None, say_if_absent: bool = True) -> Results | None:
        """Show a GPU's recording of the experiment `name` under a `title`, such as on_gpu("ktok-s").

        If there is none, show the command that would make one, unless `say_if_absent` is false.
        """
        if (results := gpu_recording(name)) is None:
            if say_if_absent:
                note(
                    f"Not recorded on a GPU. To add it: `fxlab record {name} --device cuda -o data/results`",
                    ok=False,
                )
            return None
        title = f"On a GPU: {title or name}"
        if any(result.get("ktok_s") for result in results):
            display(plots.throughput(results, title))
        elif all("hazard" in result for result in results):
            display(plots.grid(results, title, rows="torch" if name == "versions" else "remedy"))
        else:
            keys = [key for key in GPU_COLUMNS if any(key in result for result in results)]
            note(title)
            display(table(results, *keys))
        note(f"{results.provenance}, by `{results.command}`.")
        return self.keep(f"recorded-{name}-cuda", results)

    def slow(self, name: str) -> Results:
        """Run the slow experiment `name` if the profile is full, or else load it: slow("versions")."""
        if not self.full:
            return self.recorded(name)
        results = self.keep(name, catalogue.find(name)(self))
        self.on_gpu(name, say_if_absent=False)
        note(f"{results.provenance}.")
        return results
