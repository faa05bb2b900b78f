"""The log reader: stream, lines, pytest_layout, hangs, assembly, judge, render. Standard library only."""

from .judge import Finding
from .reader import triage
from .render import Triage

__all__ = ["Finding", "Triage", "triage"]
