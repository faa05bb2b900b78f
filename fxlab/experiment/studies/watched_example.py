"""Run the example script under `fxlab exec --watch --no-guard`, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from ...paths import shipped
from ...tools.watch.plan import HOLD_VARIABLE


def perform(backend: str, held: bool = False) -> dict[str, Any]:
    os.environ.update({HOLD_VARIABLE: "1"} if held else {})
    record = Path(os.environ["FXLAB_SCRATCH"]) / "watch.json"
    command = [
        sys.executable,
        "-m",
        "fxlab",
        "exec",
        "--record",
        str(record),
        "--no-guard",
        "three_drafters.py",
        backend,
    ]
    done = subprocess.run(
        command, cwd=shipped("data") / "examples", capture_output=True, text=True, timeout=600
    )
    here = f"{shipped('data') / 'examples'}/"
    found = json.loads(record.read_text().replace(here, ""))["results"][0]
    return {**found, "printed": done.stderr.replace(here, "")}
