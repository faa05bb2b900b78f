"""The log reader: stream -> lines -> assembly -> judge -> render. It needs only the standard library."""

from .judge import Finding
from .reader import triage
from .render import Triage

__all__ = ["Finding", "Triage", "triage"]
