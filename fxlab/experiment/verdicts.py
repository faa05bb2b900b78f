"""Outcomes, and the exceptions with which an experiment reports one."""


class Verdict(Exception):
    outcome: str


class Wrong(Verdict):
    outcome = "wrong"


class Uncompiled(Verdict):
    outcome = "uncompiled"


class Invalid(Verdict):
    outcome = "invalid"


class Unavailable(Verdict):
    outcome = "unavailable"


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")
