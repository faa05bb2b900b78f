"""Run many experiments in a row: show progress, and keep what has finished if interrupted."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from ..errors import FxlabError
from ..results import Result, Results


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
                print(f"[{len(results)}/{total}] {subject}: {result.outcome}", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        results.header["interrupted"] = True
        print(f"fxlab: interrupted; keeping {len(results)} of {total} results", file=sys.stderr)
    return results


def as_list(what: str, value: Any, default: Iterable[Any]) -> list[Any]:
    """One item, several, or None for the default."""
    items = list(
        default
        if value is None
        else value
        if isinstance(value, Iterable) and not isinstance(value, str)
        else [value]
    )
    if not items:
        raise FxlabError(f"no {what} given")
    return items
