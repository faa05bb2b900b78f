"""Get results ready for a plot: refuse those that it cannot draw, and group the rest."""

from ..errors import FxlabError
from ..results import Results


def require_results(results: object, made_by: str, *keys: str) -> None:
    if not isinstance(results, Results):
        raise FxlabError(f"this plot draws what {made_by} returns, not a {type(results).__name__}")
    if not results:
        raise FxlabError("there are no results to draw")
    for key in keys:
        if not all(key in result for result in results):
            raise FxlabError(f"this plot draws what {made_by} returns; these results have no {key!r}")


def split(results: Results, key: str) -> dict[str, Results]:
    """The `results` by their value of `key`, in the order in which the values first appear."""
    values = dict.fromkeys(result[key] for result in results)
    return {str(value): results.where(**{key: value}) for value in values}
