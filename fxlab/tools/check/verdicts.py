"""From the records of a job's plain and guarded runs, to one verdict and what to do about it."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...errors import FxlabError
from ...results import Result, Results
from ..exec.lost_pythons import HOW_IT_IS_LOST
from ..watch.record import COUNTS
from .advice import advise
from .explanations import RUN_AFRESH

Run = dict[str, Any]
EXIT_STATUS = {
    **dict.fromkeys(["needs-guard", "still-at-risk", "at-risk"], 1),
    **{"nothing-found": 0, "no-overlap": 3, "fails-anyway": 3},
}
ANSWERS = {
    "needs-guard": "Yes, and fxlab's guard fixes it.",
    "still-at-risk": "Yes.",
    "at-risk": "Yes.",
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
    guards = [process["installed_guard"] for process in processes if process.get("installed_guard")]
    # A launcher that compiles nothing needs no guard.
    workers = [p for p in processes if p.get("spans")] or [p for p in processes if p.torch]
    return {
        **{key: sum(p.get(key, 0) for p in processes) for key in COUNTS},
        "processes": sum(bool(process.torch) for process in processes),
        "guards": [guard for number, guard in enumerate(guards) if guard not in guards[:number]],
        "guarded": {p.remedy for p in workers} == {"guard"} and not any(guard["missing"] for guard in guards),
        "unreached": [command for process in processes for command in process.get("unreached", [])],
        "unattached": sorted({name for process in processes for name in process.get("unattached", [])}),
        "failures": [named({"kind": "error", **f}, p) for p in processes for f in p.failures] + limits,
        "tracebacks": {name: text for p in processes for name, text in p.tracebacks.items()},
        "timeline": [named(event, process) for process in busy for event in process.timeline],
    }


def judge(runs: dict[str, Run]) -> dict[str, Any]:
    """`runs` has the plain or the as-is run, then the guarded one; or only one of them."""
    first, last = next(iter(runs.values())), list(runs.values())[-1]
    found = {name: _findings(name, run, last if run is first else first) for name, run in runs.items()}
    findings = [each for name in runs for each in _distinct(name, found[name])]
    others = {name: [f for f in run["failures"] if f not in found[name]] for name, run in runs.items()}
    errors = [{**each, "is_unexplained": True} for name in runs for each in _distinct(name, others[name])]
    verdict, summary, advice = _verdict(findings, runs)
    # The summary is all in our own words, so it can be sent. The detail also quotes the job.
    quoted = [f"It could not reach: {command}" for command in last["unreached"]]
    if verdict == "fails-anyway":
        quoted = [f"The failure: {last['failure'] or first['failure']}"]
    elif errors:
        summary += " Errors that no known thread bug explains also ended some of its threads or tasks."
    detail = " ".join([summary, *quoted])
    return dict(
        verdict=verdict, summary=summary, detail=detail, advice=advice, findings=findings, errors=errors
    )


def _verdict(findings: list[dict[str, Any]], runs: dict[str, Run]) -> tuple[str, str, list[str]]:
    first, (last_name, last) = next(iter(runs.values())), list(runs.items())[-1]
    advice = advise(findings, runs)
    if any(finding["run"] == last_name for finding in findings):
        if last_name == "as-is":
            return "at-risk", "Something goes wrong in the job as it is.", advice
        return "still-at-risk", "Something goes wrong even with fxlab's guard installed.", advice
    if last["failure"] and not first["failure"]:
        summary = (
            "The job cannot run twice, it seems: only its second run failed, and by no known thread bug."
        )
        return "fails-anyway", summary, [RUN_AFRESH, *advice]
    if last["failure"] or (not findings and first["failure"]):
        advice = ["Fix that, and check again. If it fails only with threads, try processes, or one lock."]
        return "fails-anyway", "The job fails, and no known thread bug explains it.", advice
    if not last["processes"]:
        return "no-overlap", "None of the job's Pythons was checked, or had the guard.", [HOW_IT_IS_LOST]
    unseen = [f"a detector could not attach to {name}" for name in first["unattached"] + last["unattached"]]
    if last["unreached"]:
        unseen.append("it started a Python that fxlab could not reach")
    missed = f" The check did not see all of the job: {'; '.join(dict.fromkeys(unseen))}." if unseen else ""
    if findings:
        summary = "A thread bug showed in the first run, and was not seen with fxlab's guard."
        return "needs-guard", summary + missed, advice
    if unseen:
        strange = "This torch, or a library that patches it, differs from those that fxlab knows."
        return "no-overlap", missed.strip(), [HOW_IT_IS_LOST if last["unreached"] else strange]
    return _without_findings(first)


def _without_findings(run: Run) -> tuple[str, str, list[str]]:
    again = ["This covers only the code and inputs that ran. Check again when they, or torch, change."]
    no_clash = "No seed or restore of a random generator clashed with another thread."
    if not (run["spans"] or run["compile_calls"] or run["stopped"]):
        if run["threads"]:
            return "nothing-found", f"The job compiled nothing. {no_clash}", again
        return (
            "no-overlap",
            "The job compiled nothing and started no thread, so there was nothing to check.",
            again,
        )
    overlaps = (
        f"Another thread used torch during {run['overlaps']} of the job's {run['spans']} compiles and traces"
    )
    seeds = f" {no_clash}" if run["generator_writes"] else ""
    if run["overlaps"]:
        return "nothing-found", f"{overlaps}, and no known thread bug showed.{seeds}", again
    advice = "Check a run in which a new input is compiled while other threads work. A server needs traffic."
    return "no-overlap", f"{overlaps}, so this proves nothing about those.{seeds}", [advice]


def _findings(name: str, run: Run, other: Run) -> list[dict[str, Any]]:
    """An error that we do not know counts only if the other run lacks it, and threads could be its cause."""
    shared = {failure["what"].partition(":")[0] for failure in other["failures"]}
    found = [
        failure
        for failure in run["failures"]
        if failure["kind"] != "error"
        or (name != "guarded" and failure["culprit"] and failure["what"].partition(":")[0] not in shared)
    ]
    threaded = run["overlaps"] or any(not e["thread"].startswith("MainThread") for e in run["timeline"])
    fails_alone = name != "guarded" and run["failure"] and not other["failure"]
    if not found and fails_alone and run["spans"] and threaded:
        return [{"kind": "failure", "thread": "the job", "what": f"failed: {run['failure']}"}]
    return found


def _distinct(name: str, failures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    distinct: dict[object, dict[str, Any]] = {}
    for failure in failures:
        key = failure["what"], failure.get("line")
        entry = distinct.setdefault(key, {"run": name, **failure, "times": 0, "times_by_thread": Counter()})
        entry["times"] += failure.get("times", 1)
        entry["times_by_thread"][failure["thread"]] += failure.get("times", 1)
    return list(distinct.values())


def as_check(stored: Results, children: list[Result]) -> Result:
    """A saved check as it is; a watch record in the same shape, though one unheld run earns no verdict."""
    if stored.header.get("kind") not in ("check", "watch") or len(stored) != 1:
        raise FxlabError(f"this holds {stored.header.get('kind')!r} results, not a check or a watch record")
    if stored.header["kind"] == "check":
        return stored[0]
    run = summarise([stored[0], *children])
    name = "guarded" if run["guarded"] else "as-is" if run["guards"] else "plain"
    findings = _distinct(name, run["failures"])
    advice = advise(findings, {name: run})
    advice.append("A watch leaves overlaps to luck. For a verdict, run `fxlab check` on the job.")
    about = {"job": stored.command, "torch": stored[0].torch, "detail": stored[0].detail}
    return Result(
        about, verdict=f"watched: {stored[0].outcome}", advice=advice, findings=findings, runs={name: run}
    )
