"""Results, and the file format that stores them (docs/commands.md describes it)."""

from __future__ import annotations

import contextlib
import csv
import html
import io
import json
import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import FxlabError, file_errors, require_choice
from ..files import write_atomically
from .guard_hash import guard_hash
from .showing import without_math

if TYPE_CHECKING:
    import pandas

FORMAT = 1
LARGEST_FILE = 128 << 20  # a hundred times the largest recording
RESULTS_VARIABLE = "FXLAB_RESULTS"  # set by `fxlab report`: where to put what a notebook keeps
DYNAMIC_MODES = {"auto": "torch's default for dynamic", "false": "dynamic=False", "true": "dynamic=True"}


class Result(dict[str, Any]):
    """What one experiment found. A dict whose keys can also be read as attributes."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"this result has no {key!r}; it has: {', '.join(self)}") from None

    def scalars(self) -> dict[str, Any]:
        return {key: value for key, value in self.items() if not isinstance(value, (list, dict))}

    def _table(self) -> list[dict[str, Any]]:
        """A sweep's table is its `stops`, and a census's is what it found `changed`."""
        return next(
            (self[key] for key in ("rows", "stops", "changed") if isinstance(self.get(key), list)), []
        )

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{key}={value!r}' for key, value in self.scalars().items())})"

    def _repr_html_(self) -> str:
        text = {key: html.escape(str(value)) for key, value in self.scalars().items()}
        subject = " under ".join(
            text[key] for key in ("hazard", "script", "workload", "study", "remedy") if key in text
        )
        markup = (
            f"<p><b>{text.get('outcome', text.get('verdict'))}</b> &middot; {subject} &middot; "
            f"torch {text.get('torch')}<br>{text.get('detail', '')}</p>"
        )
        if "script" in self and self.get("printed"):
            markup += f"<p>It printed:</p><pre>{text['printed']}</pre>"
        for thread, traceback in self.get("tracebacks", {}).items():
            markup += (
                f"<details><summary>Traceback of {html.escape(thread)}</summary>"
                f"<pre>{html.escape(traceback)}</pre></details>"
            )
        return without_math(markup)


class Results(list[Result]):
    """A list of results, with the command and the environment that made them."""

    def __init__(
        self,
        results: Iterable[dict[str, Any]] = (),
        *,
        environment: dict[str, Any] | None = None,
        header: dict[str, Any] | None = None,
        recorded: bool = False,
    ) -> None:
        super().__init__(map(Result, results))
        self.environment = environment or {}
        self.header = dict(header or {})  # kind, command, created, and keys that we do not know
        self.recorded = recorded
        if not recorded:
            self.header.setdefault("created", datetime.now(UTC).isoformat(timespec="seconds"))
            self.header.setdefault("guard", guard_hash())

    @property
    def command(self) -> str:
        return str(self.header.get("command", ""))

    @property
    def provenance(self) -> str:
        """Whether these were measured now or recorded, and on what."""
        day = str(self.header.get("created", ""))[:10]
        when = f"Recorded {day}".strip() if self.recorded else "Measured now"
        versions = ", ".join(dict.fromkeys(str(result["torch"]) for result in self if result.get("torch")))
        on_gpu = any(result.get("device") == "cuda" for result in self)
        gpus = self.environment.get("gpus") or ["GPU"]
        hardware = (
            f"{len(gpus)} x {gpus[0]}"
            if on_gpu
            else f"CPU ({self.environment.get('cpu', 'unknown')}, {self.environment.get('cores', '?')} cores)"
        )
        text = f"{when} on {hardware}, torch {versions or self.environment.get('torch', 'unknown')}"
        # Workloads that were stored without this setting ran with dynamic=False.
        modes = {result.get("dynamic", "false") for result in self if "workload" in result}
        if modes:
            text += f"; {DYNAMIC_MODES.get(min(modes))}" + ", unless a name says otherwise" * (len(modes) > 1)
            if not on_gpu and all(result.get("cpp_wrapper") for result in self):
                text += "; Inductor's C++ wrapper"
            if (limit := min(result.get("recompile_limit", 8) for result in self)) != 8:
                text += f"; a recompile limit of {limit}"
        if any(result.get("shares_a_gpu") for result in self):
            text += "; the drafters share a GPU, so these ratios are not the incident's"
        if self.header.get("guard") != guard_hash() and any(r.get("remedy") == "guard" for r in self):
            text += "; made with another version of the guard"
        return text + "; unfinished" * bool(self.header.get("interrupted"))

    def where(self, **wanted: object) -> Results:
        """The results with these values, such as where(remedy="guard"). A list accepts any of its items."""
        known = {key: None for result in self for key in result}
        for key in wanted if self else ():
            require_choice("key", key, known)
        accepted = {key: value if isinstance(value, list) else [value] for key, value in wanted.items()}
        chosen = [r for r in self if all(r.get(key) in values for key, values in accepted.items())]
        return Results(chosen, environment=self.environment, header=self.header, recorded=self.recorded)

    def outcomes(self) -> set[str]:
        return {result.outcome for result in self}

    def frame(self) -> pandas.DataFrame:
        """Return the plain values as a pandas table, with a row for each result: results.frame().outcome"""
        import pandas

        return pandas.DataFrame([result.scalars() for result in self])

    def to_json(self) -> str:
        """One result on each line: small, and a diff shows which one changed."""
        head = json.dumps({"format": FORMAT, **self.header, "environment": self.environment})
        rows = ",\n".join(json.dumps(result) for result in self)
        return f'{head[:-1]}, "results": [\n{rows}\n]}}\n'

    def to_csv(self) -> str:
        """Return the plain values as CSV. A result that holds a table gives a line for each row."""
        rows = [{**result.scalars(), **row} for result in self for row in result._table() or [{}]]
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: spreadsheet_safe(value) for key, value in row.items()} for row in rows)
        return text.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the results to `path` as JSON, which fxlab.load opens: results.save("race.json")."""
        with file_errors(f"cannot write {path}"):
            if Path(path).exists() and not Path(path).is_file():  # a rename would replace even /dev/null
                raise FxlabError(f"cannot write {path}: it is not a plain file")
            write_atomically(Path(path), self.to_json())

    def _repr_html_(self) -> str:
        table = self.frame().to_html(index=False, na_rep="", border=0)
        return without_math(f"{table}<p>{html.escape(self.provenance)}</p>")


def spreadsheet_safe(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+@-]", value) else value


def load(path: str | os.PathLike[str]) -> Results:
    """Open the results at `path`, as stored by `--json`, a report, `Results.save` or `fxlab exec --watch`.

    Example:
        fxlab.load("reports/results/race.json").where(outcome="crash")
    """
    # Leaving this block frees what was read, so that there is room to raise.
    with contextlib.suppress(MemoryError):
        return _load(path)
    raise FxlabError(f"there is not enough memory to read {path}")


def _load(path: str | os.PathLike[str]) -> Results:
    with file_errors(f"cannot read {path}"), open(path, "rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise FxlabError(f"{path} is over {LARGEST_FILE >> 20} MB, which is too large for a results file")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FxlabError(f"{path} is damaged, or is not JSON: {error}") from error
    version = document.pop("format", None) if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise FxlabError(f'{path} is not an fxlab results file: it has no "format" number')
    if version > FORMAT:
        raise FxlabError(
            f"{path} is in format {version}, newer than this fxlab reads ({FORMAT}); upgrade fxlab"
        )
    results, environment = document.pop("results", None), document.pop("environment", None)
    if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
        raise FxlabError(f'{path} is damaged: "results" must be a list of objects')
    if not isinstance(environment, dict):
        raise FxlabError(f'{path} is damaged: "environment" must be an object')
    return Results(results, environment=environment, header=document, recorded=True)
