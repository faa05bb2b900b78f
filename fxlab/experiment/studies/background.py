"""The benchmark of data/examples/background_compile.py. Its code is a script that a reader can run alone."""

import runpy
import sys
from typing import Any

from ...paths import shipped
from ..dflash.process_setup import configure_process
from ..harness.child import set_up


def perform(remedy: str, rounds: int) -> dict[str, Any]:
    configure_process()
    set_up(remedy)
    sys.path.insert(0, str(shipped("data") / "examples"))
    return {"rows": runpy.run_module("background_benchmark")["measure"](rounds)}
