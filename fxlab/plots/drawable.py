"""Refuse results that a plot cannot draw, and say why."""

from ..errors import FxlabError
from ..results import Results


def require_results(results: object, made_by: str, *keys: str) -> None:
    if not isinstance(results, Results):
        raise FxlabError(f"this plot draws what {made_by} returns, not a {type(results).__name__}")
    if not results:
        raise FxlabError("there are no results to draw")
    if missing := [key for key in keys if not all(key in result for result in results)]:
        raise FxlabError(f"this plot draws what {made_by} returns; these results have no {missing[0]!r}")
