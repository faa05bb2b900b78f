"""Outcomes, and the exceptions with which an experiment reports one."""

from .privacy import without_escape_codes


class Outcome(Exception):
    outcome: str


class Wrong(Outcome):
    outcome = "wrong"


class Uncompiled(Outcome):
    outcome = "uncompiled"


class Invalid(Outcome):
    outcome = "invalid"


class Unavailable(Outcome):
    outcome = "unavailable"


def summary(error: BaseException) -> str:
    first_line = without_escape_codes(cut(str(error).strip().partition("\n")[0], 2000)).strip()
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def cut(text: str, most: int = 40_000) -> str:
    """Keep only the two ends of a `text` of more than `most` characters, with a mark between them."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} characters cut ...] {text[-most // 2 :]}"
