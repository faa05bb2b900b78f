"""`fxlab check --accept`: the findings that a team knows of, by kind and place."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from .messages import Failure

ACCEPT_VARIABLE = "FXLAB_ACCEPT"  # how the rules reach the job's processes, one on each line


def place(line: str | None) -> str:
    """Return "train.py:12" for the `line` "/app/train.py:12: step()", and "" if there is none."""
    found = re.match(r"(?:.*?/)??([^/]*?:\d+)(: |$)", line or "")
    return found[1] if found else ""


def rule_for(finding: Failure) -> str:
    """Return the rule that accepts this `finding` alone, such as "seed-clash:train.py:12"."""
    return f"{finding['kind']}:{place(finding.get('line'))}"


def is_accepted(finding: Failure, rules: Iterable[str]) -> bool:
    """Whether one of the `rules` matches the `finding`. A rule may have wildcards, or leave out the line."""
    return any(fnmatchcase(rule_for(finding), rule + line) for rule in rules for line in ("", ":*"))
