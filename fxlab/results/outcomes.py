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
    first_line = without_escape_codes(str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")
