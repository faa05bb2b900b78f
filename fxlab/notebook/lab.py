"""The `lab` object of every notebook: experiments, the claims made about them, and what the report keeps."""

from __future__ import annotations

import html
import json
import os
import re
import sys
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Any

import pandas
from IPython import get_ipython
from IPython.display import HTML, display

from .. import plots
from ..experiment import catalogue
from ..experiment.shipped_results import gpu_recording, recording
from ..experiment.workbench import Workbench
from ..pages.notes import note
from ..paths import shipped
from ..results import RESULTS_VARIABLE, Result, Results
from ..results.showing import without_math
from . import parameters
from .progress import Progress

PROSE_TORCH = "2.11.0"
GPU_COLUMNS = ("arm", "threads", "device", "outcome", "survivors", "output_error", "gradient_error", "detail")


class Lab(Workbench):
    def __init__(self, profile: str, device: str, torch_version: str, python: str, **own: str | Path) -> None:
        parameters.validate(
            {"profile": profile, "device": device, "torch_version": torch_version, "python": python, **own}
        )
        follow_cells(self)
        super().__init__(profile, device, torch_version or None, python or None)
        self.full, self.finished = profile == "full", self.gather([])

    def _done(self, results: Any) -> Any:
        for result in results if isinstance(results, list) else [results]:
            _this_cell.append(result)
            printed = result.get("printed") if "hazard" in result else None  # by the user's own remedy
            if printed and printed not in (r.get("printed") for r in _this_cell[:-1]):
                print(printed, end="")
            if result.get("remedy_raised") and result.detail not in (r.detail for r in _this_cell[:-1]):
                note(
                    f"The remedy `{result.remedy}` raised an error of its own, so it was not tested:",
                    ok=False,
                )
                print(*result.tracebacks.values(), sep="\n", file=sys.stderr)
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
        """Return the recording of the slow experiment `name`, and say where it was made: recorded("soak")."""
        results = recording(name)
        self.on_gpu(name, say_if_absent=False)
        note(f"{results.provenance}, by `{results.command}`.")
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
        """Run the slow experiment `name` if the profile is full, or else load its recording: slow("soak")."""
        if not self.full:
            return self.recorded(name)
        results = self.keep(name, catalogue.find(name)(self))
        self.on_gpu(name, say_if_absent=False)
        note(f"{results.provenance}.")
        return results

    def check(self, text: str, holds: object, on: Results | None = None) -> None:
        """Show `text` with a tick if `holds` is true, and raise if not: check("it died", died).

        If `on` is a recording, the tick says that nothing was run now.
        """
        if not holds:
            raise AssertionError(f"This does not hold on torch {self.torch}: {text}")
        if on is not None and on.recorded:
            note(f"\N{WHITE DIAMOND} True of the recording, and not run now: {text}")
        else:
            note(f"Checked: {text}", ok=True)

    def by_luck(self, text: str, holds: object) -> None:
        """Say whether `text` `holds` in an unforced run, and never raise: by_luck("it died", died)."""
        note(
            f"Here {text}." if holds else f"This run differs from the text: it is not so that {text}.",
            None if holds else False,
        )

    def claim(self, text: str, holds: object, torch: str | None = None, quiet: bool = False) -> None:
        """Like check() on torch 2.11.0. On another release, only say whether `text` `holds`.

        For a cell that ran in the kernel, pass its `torch`: claim("it raised", raised, torch.__version__)
        With `quiet`, a claim that holds shows nothing.
        """
        if holds and quiet:
            return
        version = (torch or self.torch).partition("+")[0]
        if holds or version == PROSE_TORCH:
            self.check(text, holds)
        else:
            note(f"Not so on torch {version}: {text}", ok=False)

    def title(self, finding: str, topic: str) -> str:
        """Return the `finding` on torch 2.11.0, and the `topic` on another: title("It dies", "A race")."""
        return finding if self.torch == PROSE_TORCH else f"{topic}, on torch {self.torch}"

    def expect(self, results: Result | Iterable[Result], quiet: bool = False) -> None:
        """Raise unless `results` have the outcomes recorded for this torch: expect(lab.run("rng-rewind")).

        On a release with no recording, say so and go on. With `quiet`, agreement shows nothing.
        """
        found = [results] if isinstance(results, Result) else list(results)
        known = _expectations(self.torch)
        new, exempt, surprises = 0, [], []
        for result in found:
            expected = known.get((result.hazard, result.remedy))
            if expected is None:
                new += 1
            elif result.outcome not in (expected, "hang") and _up_to_the_machine(result):
                exempt.append(f"{result.hazard}, {result.remedy}: {result.outcome}")
            elif result.outcome != expected:
                surprises.append(
                    f"{result.hazard}, {result.remedy}: not {expected} but {result.outcome}: {result.detail}"
                )
        if surprises:
            raise AssertionError(f"Unexpected on torch {self.torch}:\n" + "\n".join(surprises))
        if new:
            note(
                f"Not checked: {new} of these {len(found)} have no recorded outcome on torch {self.torch}.",
                ok=False,
            )
        elif not quiet:
            agreed = len(found) - len(exempt)
            note(
                f"Checked: the same outcome as recorded for torch {self.torch} ({agreed} of {len(found)}).",
                ok=bool(agreed),
            )
        if exempt:
            note(f"Not checked, because it depends on the machine: {'; '.join(exempt)}.", ok=False)


_this_cell: list[Result] = []
_labs: list[Lab | None] = []


def follow_cells(lab: Lab | None = None) -> None:
    """Show progress in slow cells, and after an interrupt leave what had finished in `lab.finished`."""

    def ended(cell: Any) -> None:
        if cell and isinstance(cell.error_in_exec, KeyboardInterrupt) and (latest := _labs[-1]):
            latest.finished = latest.gather(_this_cell)
            note(f"Interrupted. `lab.finished` has the {len(_this_cell)} experiments that had ended.", False)
        _this_cell.clear()

    if not _labs and (shell := get_ipython()):
        Progress(shell)
        shell.events.register("post_run_cell", ended)
    _labs[:] = [lab]


def _expectations(torch: str) -> dict[tuple[str, str], str]:
    """The recorded outcomes on this release, by hazard and remedy."""
    known = [*recording("versions").where(torch=torch), *recording("whole-grid").where(torch=torch)]
    return {(result.hazard, result.remedy): result.outcome for result in known}


def _up_to_the_machine(result: Result) -> bool:
    """Absent hardware, or (unguarded) what a use after free happens to find."""
    if result.hazard == "cudagraph-tls" and result.get("device") == "cuda":  # a CPU covers a part only
        return True
    if result.hazard == "device-guard" and result.remedy != "guard":
        return True
    return result.outcome == "unavailable" and result.hazard in (
        "device-guard",
        "triton-autotuner",
        "caching-autotuner",
    )


def incident() -> dict[str, Any]:
    """What the incident reported. Nothing in it was measured by us."""
    return json.loads((shipped("data") / "incident" / "reported.json").read_text())


def table(rows: Iterable[dict[str, Any]], *columns: str) -> HTML:
    """Rows as a plain table, with long text kept whole."""
    found = list(rows)
    names = columns or tuple(dict.fromkeys(key for row in found for key in row))
    frame = pandas.DataFrame([[_cell(row.get(name)) for name in names] for row in found], columns=names)
    markup = re.sub("<(t[dh])>", r'<\1 style="text-align:left">', frame.to_html(index=False, border=0))
    return HTML(without_math(markup))


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
