"""`fxlab triage`: say whether the failures in a log are thread bugs.

reader.py passes a log through log_file, line_patterns, pytest_layout, hangs, tracebacks, judge.
signatures.py lists the known failures, and result.py shows the findings.
"""

from .judge import Finding
from .reader import triage
from .result import Triage

__all__ = ["Finding", "Triage", "triage"]
