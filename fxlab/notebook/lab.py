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
from ..errors import file_errors
from ..experiment import catalogue
from ..experiment.shipped_results import gpu_recording, recording
from ..experiment.workbench import Workbench
from ..pages.notes import note
from ..results import RESULTS_VARIABLE, Results
from ..results.baseline import Baseline, store
from . import cells, parameters
from .claims import PROSE_TORCH, Claims
from .tables import table

GPU_COLUMNS = ("arm", "threads", "device", "outcome", "survivors", "output_error", "gradient_error", "detail")


class Lab(Workbench, Claims):
    """Takes a notebook's parameters. Its results are filed under the name `notebook`."""

    def __init__(
        self,
        profile: str,
        device: str,
        torch_version: str,
        python: str,
        results_folder: str = "",
        baseline: str = "",
        notebook: str = "unnamed",
        **own: str | Path,
    ) -> None:
        own.update(python=python, results_folder=results_folder, baseline=baseline)
        parameters.validate({"profile": profile, "device": device, "torch_version": torch_version, **own})
        self._baseline = Baseline(baseline) if baseline else None
        cells.follow()
        super().__init__(profile, device, torch_version or None, python or None)
        self.full, self.finished = profile == "full", self.gather([])
        self._notebook = notebook
        self._kept: dict[str, Results] = {}
        self._failures: list[str] = []
        self._folders = [Path(os.environ[RESULTS_VARIABLE])] if os.environ.get(RESULTS_VARIABLE) else []
        if results_folder:
            folder = Path(results_folder, f"torch-{self.torch}", notebook).expanduser().absolute()
            with file_errors(f"results_folder: cannot make {folder}"):
                folder.mkdir(parents=True, exist_ok=True)
            self._folders.append(folder)
        cells.labs[:] = [self]

    def _fail(self, text: str) -> None:
        """With a baseline, the notebook goes on, so that everything is written and compared."""
        if not self._baseline:
            raise AssertionError(text)
        note(text, ok=False)
        self._failures.append(text)

    def finish(self) -> None:
        """In the last cell, show how the kept results differ from the baseline, and raise if they do."""
        if not self._baseline:
            return
        comparison = self._baseline.compare(self._kept, [self._notebook], self.torch)
        note(comparison.summary, ok=comparison.passed)
        if comparison.changes:
            display(table(comparison.changes))
        if self._failures or not comparison.passed:  # papermill's log shows the error, and not the table
            raise AssertionError("\n".join([str(comparison), *self._failures]))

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
        """Store `results` as NAME.json and NAME.csv for a report or a batch: keep("mine", results)."""
        kept = results if isinstance(results, Results) else self.gather(results)
        kept.header.update(recorded=kept.recorded, notebook=self._notebook)
        self._kept[name] = kept
        for folder in self._folders:
            store(kept, folder / f"{name}.json")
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
