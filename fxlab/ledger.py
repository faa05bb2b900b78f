"""The account, in data/ledger.toml, of the state that a compile, a trace or an export shares."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from typing import Any

from .paths import shipped

STATES = ("open", "fixed", "harmless")


def entries(states: Iterable[str] = STATES) -> list[dict[str, Any]]:
    """The entries in these `states`. Those of ["bug"] are the bugs of torch's latest release."""
    ledger = tomllib.loads((shipped("data") / "ledger.toml").read_text(encoding="utf-8"))
    return [{"state": state, **entry} for state in states for entry in ledger[state]]


def pieces(censuses: Iterable[dict[str, Any]]) -> set[str]:
    """What these results of the census found, by the ledger's names."""
    found = set()
    for census in censuses:
        found |= {change["name"] for change in census["changed"]}
        found |= {f"{name}, written back" for name in census["written_back"]}
    return found


def unexplained(censuses: Iterable[dict[str, Any]]) -> list[str]:
    return sorted(pieces(censuses) - {piece for entry in entries() for piece in entry["pieces"]})
