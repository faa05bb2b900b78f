"""What to do about a check's findings: at most one line to paste, and then whatever that does not cure."""

from typing import Any

from ..watch import explanations as say

NOT_ALWAYS_CURED = ("setting-left", "eager", "reset", "hang")  # the guard removes only some of their causes
INSTALL_SOONER = "The job has the guard by its end. Make sure that it is installed before any thread starts."


def advise(findings: list[dict[str, Any]], runs: dict[str, dict[str, Any]]) -> list[str]:
    """Return the steps for the `findings` of these `runs`. A finding in the last run was not cured."""
    last_name, last = list(runs.items())[-1]
    own: dict[str, Any] = next(iter(runs.get("as-is", {}).get("guards", [])), {})
    options = set(own.get("options", []))
    steps: list[str] = []
    needs_the_line = False
    for finding in findings:
        is_left, generator = finding["run"] == last_name, finding.get("generator")
        is_torchs = generator in ("cpu", "cuda") or (
            not generator and finding["kind"] == "checkpoint-mismatch"
        )
        had_own_rng = is_left and any("own_rng" in guard["options"] for guard in last["guards"])
        if is_torchs and not had_own_rng:
            options.add("own_rng")
            needs_the_line = True
            steps.insert(0, say.ABOUT_OWN_RNG)
        elif generator:
            steps.append(say.OWN_GENERATOR.format(say.MAKE_A_GENERATOR[generator]))
        elif finding.get("config_differs"):
            steps.append(say.CONFIG_IN_EACH_THREAD)
        else:
            if not runs[finding["run"]]["guarded"]:
                needs_the_line = True
            elif finding["run"] == "as-is" and finding["kind"] not in NOT_ALWAYS_CURED:
                steps.append(INSTALL_SOONER)
            if is_left and (last["guarded"] or finding["kind"] in NOT_ALWAYS_CURED):
                steps.append(say.EXPLANATIONS[finding["kind"]].way_round)
    if needs_the_line:
        package = own.get("package", "fxlab.guard")
        arguments = ", ".join(f"{option}=True" for option in sorted(options))
        steps.insert(0, say.ADD_THE_GUARD.format(line=f"import {package}; {package}.install({arguments})"))
    return list(dict.fromkeys(steps))
