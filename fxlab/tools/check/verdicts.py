"""From the records of a job's plain and guarded runs, to one verdict and what to do about it."""

from __future__ import annotations

from typing import Any

from ...errors import FxlabError
from ...results import Result, Results
from .explanations import ADD_OWN_RNG, ADD_THE_GUARD, EXPLANATIONS

Run = dict[str, Any]
EXIT_STATUS = {"needs-guard": 1, "still-at-risk": 1, "nothing-found": 0, "no-overlap": 3, "fails-anyway": 3}
NEED_MORE = ("seed-clash", "checkpoint-mismatch", "setting-left", "eager", "reset")  # than the guard alone
ANSWERS = {
    "needs-guard": "Yes, and fxlab's guard fixes it.",
    "still-at-risk": "Yes.",
    "nothing-found": "No risk was found.",
    "no-overlap": "The check could not tell.",
    "fails-anyway": "The check could not tell.",
}


def summarise(processes: list[Result]) -> Run:
    """One run, from the record of each of its processes. With several, a thread's name has its process's."""

    def named(item: dict[str, Any], process: Result) -> dict[str, Any]:
        return {**item, "thread": item["thread"] + f" (pid {process.get('pid')})" * (len(busy) > 1)}

    busy = [process for process in processes if process.timeline]
    # A record that predates `kind` lists its recompile limits apart from its failures.
    limits = [
        {"kind": "eager", "thread": "a thread", "what": f"found that {function} has hit the recompile limit"}
        for process in processes
        if "spans" not in process
        for function in process.over_recompile_limit
    ]
    return {
        **{key: sum(p.get(key, 0) for p in processes) for key in ("spans", "overlaps", "dead_threads")},
        "processes": sum(bool(process.torch) for process in processes),
        "guarded": any(p.torch for p in processes) and all(p.remedy == "guard" for p in processes if p.torch),
        "unreached": [command for process in processes for command in process.get("unreached", [])],
        "unattached": sorted({name for process in processes for name in process.get("unattached", [])}),
        "failures": [named({"kind": "error", **f}, p) for p in processes for f in p.failures] + limits,
        "tracebacks": {name: text for p in processes for name, text in p.tracebacks.items()},
        "timeline": [named(event, process) for process in busy for event in process.timeline],
    }


def judge(runs: dict[str, Run]) -> dict[str, Any]:
    """`runs` has the guarded run, and usually the plain one."""
    guarded = runs["guarded"]
    first = runs.get("plain", guarded)
    found = {name: _findings(name, run, guarded if name == "plain" else first) for name, run in runs.items()}
    findings = [each for name in runs for each in _distinct(name, found[name])]
    others = {name: [f for f in run["failures"] if f not in found[name]] for name, run in runs.items()}
    errors = [{**each, "is_unexplained": True} for name in runs for each in _distinct(name, others[name])]
    verdict, detail, advice = _verdict(findings, first, guarded)
    if errors and verdict != "fails-anyway":
        detail += " Errors that no known thread bug explains also ended some of its threads or tasks."
    return {"verdict": verdict, "detail": detail, "advice": advice, "findings": findings, "errors": errors}


def _verdict(findings: list[dict[str, Any]], first: Run, guarded: Run) -> tuple[str, str, list[str]]:
    kinds = {name: [f["kind"] for f in findings if f["run"] == name] for name in ("plain", "guarded")}
    cured = [kind for kind in kinds["plain"] if kind not in kinds["guarded"]]
    needs_own_rng = guarded.get("own_rng") and any(EXPLANATIONS[k].way_round == ADD_OWN_RNG for k in cured)
    cure = [ADD_OWN_RNG if needs_own_rng else ADD_THE_GUARD] * bool(cured)
    if kinds["guarded"]:
        advice = list(dict.fromkeys([*(EXPLANATIONS[kind].way_round for kind in kinds["guarded"]), *cure]))
        return "still-at-risk", "Something goes wrong even with fxlab's guard installed.", advice
    if failure := guarded["failure"] or (not findings and first["failure"]):
        advice = ["Fix that, and check again. If it fails only with threads, try processes, or one lock."]
        return "fails-anyway", f"The job fails, and no known thread bug explains it: {failure}", advice
    unseen = [
        f"it started a Python that fxlab could not reach: {c}"
        for c in first["unreached"] + guarded["unreached"]
    ]
    unseen += [
        f"a detector could not attach to {name}" for name in first["unattached"] + guarded["unattached"]
    ]
    if findings:
        if first["guarded"] and not needs_own_rng:
            cure = ["The job has the guard by its end. Install it sooner: before any thread starts."]
        detail = "A thread bug showed without fxlab's guard, and was not seen with it."
        return "needs-guard", detail + "".join(f" But {gap}." for gap in unseen[:1]), cure
    if unseen:
        advice = ["Start each Python with the job's environment, and without -E, -I or -S."] * (
            "reach" in unseen[0]
        )
        advice = advice or ["This torch, or a library that patches it, differs from those that fxlab knows."]
        return (
            "no-overlap",
            f"The check did not see all of the job: {'; '.join(dict.fromkeys(unseen))}.",
            advice,
        )
    share = f"{first['overlaps']} of the job's {first['spans']}"
    overlaps = f"Another thread used torch during {share} compiles and traces"
    if first["overlaps"]:
        advice = ["This covers only the code and inputs that ran. Check again when they, or torch, change."]
        return "nothing-found", f"{overlaps}, and no known thread bug showed.", advice
    advice = [
        "Check a run in which a new input shape arrives while other threads work. A server needs traffic."
    ]
    return "no-overlap", f"{overlaps}, so this proves nothing.", advice


def _findings(name: str, run: Run, other: Run) -> list[dict[str, Any]]:
    """An error that we do not know counts only if the other run lacks it, and threads could be its cause."""
    shared = {failure["what"].partition(":")[0] for failure in other["failures"]}
    found = [
        failure
        for failure in run["failures"]
        if failure["kind"] != "error"
        or (name == "plain" and failure["culprit"] and failure["what"].partition(":")[0] not in shared)
    ]
    threaded = run["overlaps"] or any(not e["thread"].startswith("MainThread") for e in run["timeline"])
    if not found and run["failure"] and not other["failure"] and run["spans"] and threaded:
        return [{"kind": "failure", "thread": "the job", "what": f"failed: {run['failure']}"}]
    return found


def _distinct(name: str, failures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    distinct: dict[object, dict[str, Any]] = {}
    for failure in failures:
        key = failure["what"], failure.get("line")
        distinct.setdefault(key, {"run": name, **failure, "times": 0})["times"] += 1
    return list(distinct.values())


def as_check(stored: Results, children: list[Result]) -> Result:
    """A saved check as it is; a watch record in the same shape, though one unheld run earns no verdict."""
    if stored.header.get("kind") not in ("check", "watch") or len(stored) != 1:
        raise FxlabError(f"this holds {stored.header.get('kind')!r} results, not a check or a watch record")
    if stored.header["kind"] == "check":
        return stored[0]
    run, name = summarise([stored[0], *children]), "guarded" if stored[0].remedy == "guard" else "plain"
    findings = [{"run": name, **failure, "times": 1} for failure in run["failures"]]
    kinds = dict.fromkeys(finding["kind"] for finding in findings)
    advice = [ADD_THE_GUARD] * bool(findings and name == "plain")
    advice += list(dict.fromkeys(EXPLANATIONS[kind].way_round for kind in kinds if kind in NEED_MORE))
    advice += ["A watch leaves overlaps to luck. For a verdict, run `fxlab check` on the job."]
    about = {"job": stored.command, "torch": stored[0].torch, "detail": stored[0].detail}
    return Result(
        about, verdict=f"watched: {stored[0].outcome}", advice=advice, findings=findings, runs={name: run}
    )
