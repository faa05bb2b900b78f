"""What to do about a check's findings: at most one line to paste, and then whatever that does not cure."""

from . import explanations as say
from .shapes import Finding, Runs

NOT_ALWAYS_CURED = ("setting-left", "eager", "reset", "hang")  # the guard removes only some of their causes
NEVER_CURED = ("config-unseen", "setting-compiled", "python", "numpy")  # kinds of finding, and generators


def advise(findings: list[Finding], runs: Runs) -> list[str]:
    """Return the steps for the `findings` of these `runs`. A finding in the last run was not cured."""
    steps: list[str] = []
    for finding in findings:
        run, kind, generator = runs[finding["run"]], finding["kind"], finding.get("generator")
        is_curable = kind not in NEVER_CURED and generator not in NEVER_CURED
        is_always_cured = is_curable and kind not in NOT_ALWAYS_CURED
        has_own_rng = any("own_rng" in guard["options"] for guard in run["guards"])
        if generator == "cpu" and kind != "checkpoint-mismatch" and not has_own_rng:
            # The default guard leaves seeds and restores as torch has them.
            steps.insert(0, say.ADD_OWN_RNG)
            continue
        if is_curable and not run["guarded"]:
            steps.insert(0, say.APPLY_EVERY_PATCH if run["guards"] else say.ADD_THE_GUARD)
        elif is_always_cured and finding["run"] == "as-is" and finding.get("hazards") != []:
            steps.append(say.INSTALL_SOONER)  # an error with no hazard, such as the guard's own, is not cured
        if finding["run"] == [*runs][-1] and (run["guarded"] or not is_always_cured):
            steps.append(say.OWN_GENERATOR[generator] if generator else say.EXPLANATIONS[kind].way_around)
    return [
        step for step in dict.fromkeys(steps) if step != say.ADD_THE_GUARD or say.ADD_OWN_RNG not in steps
    ]
