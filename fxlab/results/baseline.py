"""Store a run's results so that a later run can be compared with them, and make that comparison."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import FxlabError
from ..files import write_atomically
from . import Result, Results, load
from .privacy import scrub, without_escape_codes

# These keys say which experiment a result is of. Results that agree in all of them are told apart by order.
SUBJECT = (
    "hazard",
    "script",
    "workload",
    "study",
    "activity",
    "claim",
    "job",
    "file",
    "remedy",
    "arm",
    "form",
    "landing",
    "one_thread",
)


class Comparison(NamedTuple):
    passed: bool
    summary: str
    changes: list[dict[str, str]]

    def __str__(self) -> str:
        lines = map("{set}: {result}: {baseline} -> {now}".format_map, self.changes)
        return without_escape_codes("\n".join([self.summary, *lines]))


def store(results: Results, path: Path) -> None:
    """Write `results` to the JSON file `path`, and beside it as CSV that can be joined with other runs'."""
    results.save(path)
    origin = {
        "notebook": results.header.get("notebook"),
        "set": path.stem,
        "torch": results.environment.get("torch"),
    }
    labelled = Results({**origin, "result": number, **result} for number, result in enumerate(results, 1))
    write_atomically(path.with_suffix(".csv"), labelled.to_csv())


class Baseline:
    """The results in `folder`. They are read at once, so the run may go on to replace them."""

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder).expanduser()
        paths = [*folder.glob("*.json"), *folder.glob("torch-*/*/*.json")]
        self._sets = [(path.stem, load(path)) for path in paths if not path.name.startswith(".")]
        if not self._sets:
            raise FxlabError(f"baseline: {folder} is not a folder with an earlier run's results")

    def compare(self, now: dict[str, Results], notebooks: Iterable[str], torch: str) -> Comparison:
        """Compare the sets that `notebooks` have made `now`, by name, on the release `torch`."""
        after = _findings(now)
        # Older files do not name their notebook, so only those whose outcomes were measured again count.
        again = {name for name, _ in after}
        earlier = {name: found for name, found in self._sets_of(None, torch).items() if name in again}
        for notebook in {*notebooks, *(found.header.get("notebook") for found in now.values())} - {None}:
            earlier |= self._sets_of(notebook, torch)
        before = _findings(earlier)
        if not before:
            return Comparison(
                False, "The baseline has no forced outcome or verdict to compare with this run.", []
            )
        changes = [
            {"set": key[0], "result": key[1], "baseline": was, "now": after.get(key, "gone")}
            for key, was in before.items()
            if after.get(key) != was
        ]
        releases = ", ".join(sorted({str(found.environment.get("torch")) for found in earlier.values()}))
        summary = (
            f"{len(changes)} of the baseline's {len(before)} outcomes and verdicts changed "
            f"(torch {releases} then, {torch} now). {len(after.keys() - before.keys())} are new."
        )
        return Comparison(not changes, summary, changes)

    def _sets_of(self, notebook: str | None, torch: str) -> dict[str, Results]:
        """What `notebook` stored on the release `torch`, or else on the release that it last ran on."""
        by_release: dict[str | None, dict[str, Results]] = {}
        latest: dict[str, Results] = {}
        for name, found in sorted(self._sets, key=lambda pair: pair[1].header.get("created", "")):
            if found.header.get("notebook") == notebook and not name.startswith("recorded-"):
                latest = by_release.setdefault(found.environment.get("torch"), {})
                latest[name] = found
        return by_release.get(torch, latest)


def _findings(sets: dict[str, Results]) -> dict[tuple[str, str], str]:
    """Each outcome or verdict that should be the same in every run, by its set and its subject."""
    findings = {}
    for name, results in sorted(sets.items()):
        spans_releases = len({result.get("torch") for result in results}) > 1
        keys = ("torch", *SUBJECT) if spans_releases else SUBJECT
        seen: Counter[str] = Counter()
        for result in results:
            finding = result.get("verdict") or result.get("outcome")
            if finding and not name.startswith("recorded-") and not _is_up_to_chance(result):
                # A report's files have their paths shortened, so both sides get that form.
                subject = ", ".join(f"{key}={scrub(result[key], True)}" for key in keys if result.get(key))
                seen[subject] += 1
                findings[name, f"{subject} #{seen[subject]}".removesuffix(" #1")] = finding
    return findings


def _is_up_to_chance(result: Result) -> bool:
    """A timing, a run that forces nothing, or what a use after free happens to find."""
    if "workload" in result:
        return not result.get("forced")
    if result.get("hazard") == "device-guard":
        return result.get("remedy") != "guard"
    return result.get("study") in ("overhead", "background")
