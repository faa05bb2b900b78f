"""What the incident reported, and verdicts on its three claims that only a GPU can test."""

import json
from typing import Any

from ..experiment.shipped_results import gpu_recording
from ..intervals import speed_ratio
from ..paths import shipped
from ..results import Results

ERRORS = {"forced-drafters": "symbolically trace", "cuda-graphs": "AssertionError"}


def incident() -> dict[str, Any]:
    """What the incident reported. Nothing in it was measured by us."""
    return json.loads((shipped("data") / "incident" / "reported.json").read_text())


def from_a_gpu(name: str) -> str:
    """Return the verdict that the GPU recording `name` supports, such as from_a_gpu("cuda-graphs")."""
    if (found := gpu_recording(name)) is None:
        return "needs a GPU"
    build = "2.11.0+cu130" if name == "forced-drafters" else "2.11.0"
    if not found.environment["torch_build"].startswith(build):
        return f"needs torch {build} on a GPU"
    holds = _died_of(found, ERRORS[name]) if name in ERRORS else _lost_4x(found)
    verdict = {True: "confirmed", False: "not reproduced", None: "not tested: the run failed in another way"}
    return f"{verdict[holds]} (recorded on {found.environment['gpus'][0]})"


def _died_of(found: Results, error: str) -> bool | None:
    """A hang, or a crash with another error, says nothing about the claim."""
    plain = [result for result in found if result.get("remedy") == "none"]
    if any(result.outcome == "crash" and error in result.detail for result in plain):
        return True
    return False if {result.outcome for result in plain} == {"ok"} else None


def _lost_4x(found: Results) -> bool | None:
    """If even the guard's run hit the recompile limit, then duplicates were not the cause of the loss."""
    outcomes = {result.get("arm"): result.outcome for result in found}
    if any(outcomes.get(control) != "ok" for control in ("guard, limit 8", "force-compile, limit 32")):
        return None
    loss = speed_ratio(found, "guard, limit 8", "force-compile, limit 8")
    return loss.low > 4 if loss.pairs else None
