"""What to do about a check's findings: at most one line to paste, and then whatever that does not cure."""

from typing import Any

from . import explanations as say

NOT_ALWAYS_CURED = ("setting-left", "eager", "reset", "hang")  # the guard removes only some of their causes


def advise(findings: list[dict[str, Any]], runs: dict[str, dict[str, Any]]) -> list[str]:
    """Return the steps for the `findings` of these `runs`. A finding in the last run was not cured."""
    steps: list[str] = []
    for finding in findings:
        run, kind, generator = runs[finding["run"]], finding["kind"], finding.get("generator")
        is_never_cured = generator in ("python", "numpy") or kind == "config-unseen"
        if not (run["guarded"] or is_never_cured):
            steps.insert(0, say.APPLY_EVERY_PATCH if run["guards"] else say.ADD_THE_GUARD)
        elif finding["run"] == "as-is" and not (is_never_cured or kind in NOT_ALWAYS_CURED):
            steps.append(say.INSTALL_SOONER)
        if finding["run"] == [*runs][-1] and (run["guarded"] or is_never_cured or kind in NOT_ALWAYS_CURED):
            steps.append(say.OWN_GENERATOR[generator] if generator else say.EXPLANATIONS[kind].way_around)
    return list(dict.fromkeys(steps))
