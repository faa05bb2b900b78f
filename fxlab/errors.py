"""The one error that means "the request was bad", which the command line prints without a traceback."""

import contextlib
from collections.abc import Collection, Iterator


class FxlabError(ValueError):
    """Bad input, or something missing from this machine. The message names the cause."""


@contextlib.contextmanager
def file_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FxlabError(f"{prefix}: {error.strerror}") from error


def require_choice(what: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise FxlabError(f"unknown {what} {value!r}; choose from: {', '.join(valid)}")


def require_count(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise FxlabError(f"{what} must be a whole number of at least 1, not {value!r}")
