"""Run many experiments in a row: show progress, and keep what has finished if interrupted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..errors import FxlabError
from ..results import Result, Results
from ..results.showing import say


def collect(
    pending: Iterable[Result], total: int, environment: dict[str, Any], kind: str, progress: bool
) -> Results:
    results = Results(environment=environment, header={"kind": kind, "command": f"fxlab.{kind}()"})
    try:
        for result in pending:
            results.append(result)
            if progress:
                what = result.get("hazard") or result.workload
                subject = f"{what} under {result.get('arm', result.remedy)}"
                say(f"[{len(results)}/{total}] {subject}: {result.outcome}", prefix="")
    except KeyboardInterrupt:
        results.header["interrupted"] = True
        say(f"interrupted; keeping {len(results)} of {total} results")
    return results


def as_list(what: str, value: Any, default: Iterable[Any]) -> list[Any]:
    """One item, several, or None for the default."""
    value = default if value is None else value
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not items:
        raise FxlabError(f"no {what} given")
    return items
