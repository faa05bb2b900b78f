"""The parts of a check's result. They are plain dicts, since docs/commands.md fixes them as JSON."""

from typing import Any

Finding = dict[str, Any]
Run = dict[str, Any]
Runs = dict[str, Run]  # the plain or the as-is run, and then the guarded one; or only one of them
