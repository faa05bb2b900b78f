"""Run many experiments in a row: show progress, and keep what has finished if interrupted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..errors import FxlabError
from ..results import Result, Results


def run_all(
    jobs: Sequence[Callable[[], Result]], environment: dict[str, Any], kind: str, command: str, progress: bool
) -> Results:
    results = Results(environment=environment, header={"kind": kind, "command": command})
    try:
        for job in jobs:
            results.append(result := job())
            if progress:
                subject = f"{result.get('hazard') or result.get('workload')} under {result['remedy']}"
                print(f"[{len(results)}/{len(jobs)}] {subject}: {result['outcome']}", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        results.header["interrupted"] = True
        print(f"fxlab: interrupted; keeping {len(results)} of {len(jobs)} results", file=sys.stderr)
    return results


def as_list(what: str, value: Any, default: Iterable[Any]) -> list[Any]:
    """One item, several, or None for the default."""
    items = list(default if value is None else value if isinstance(value, Iterable) and not isinstance(value, str) else [value])
    if not items:
        raise FxlabError(f"no {what} given")
    return items
