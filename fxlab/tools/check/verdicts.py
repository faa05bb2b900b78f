"""From the records of a job's plain and guarded runs, to one verdict and what to do about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...results import Result
from ..exec.lost_pythons import HOW_IT_IS_LOST
from ..triage.signatures import signature_of
from ..watch.accepting import is_accepted
from ..watch.record import COUNTS
from . import explanations as say
from .advice import advise
from .shapes import Finding, Run, Runs

Conclusion = tuple[str, str, list[str]]  # the verdict, its summary, and the advice


def exit_status(result: Result) -> int:
    """Return 0 if the check `result` passes, 1 for a finding, and 3 if it proves nothing."""
    if result.verdict == "nothing-found" or result.accepted:
        return 0
    return 3 if result.verdict in ("no-overlap", "fails-anyway") else 1


def summarise(processes: list[Result]) -> Run:
    """One run, from the record of each of its processes. With several, a thread's name has its process's."""

    def named(item: dict[str, Any], process: Result) -> dict[str, Any]:
        keys = [key for key in ("thread", "culprit", "other") if item.get(key) and len(busy) > 1]
        return item | {key: f"{item[key]} (pid {process.get('pid')})" for key in keys}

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


def judge(runs: Runs, accept: Sequence[str] = ()) -> dict[str, Any]:
    """Judge the `runs`. Findings that match a rule in `accept` are listed, but do not count."""
    in_order = list(runs.values())
    first, last = in_order[0], in_order[-1]  # which may be the same
    findings, errors = [], []
    for name, run in runs.items():
        found = _findings(name, run, last if run is first else first)
        findings += [each | {"accepted": is_accepted(each, accept)} for each in _distinct(name, found)]
        others = [failure for failure in run["failures"] if failure not in found]
        errors += [each | {"is_unexplained": True} for each in _distinct(name, others)]
    counted = [each for each in findings if not each["accepted"]]
    verdict, summary, advice = _verdict(counted, runs, first, last)
    # A job may prevent overlaps on purpose, but nobody means the check to miss a part of it.
    accepted = verdict == "no-overlap" and verdict in accept and not _unseen(first, last)
    if accepted:
        summary += " `--accept` lets this verdict pass."
    if counted != findings:
        summary += " That leaves aside the findings that are marked as accepted."
    # The summary is all in our own words, so it can be sent. The detail also quotes the job.
    quoted = [f"It could not reach: {command}" for command in last["unreached"]]
    if verdict == "fails-anyway":
        quoted = [f"The failure: {last['failure'] or first['failure']}"]
    elif errors:
        summary += " Errors that it cannot tie to a thread bug also ended some threads or tasks."
    return {
        "verdict": verdict,
        "accepted": accepted,
        "summary": summary,
        "detail": " ".join([summary, *quoted]),
        "advice": advice,
        "findings": findings,
        "errors": errors,
    }


def _verdict(findings: list[Finding], runs: Runs, first: Run, last: Run) -> Conclusion:
    advice, unseen = advise(findings, runs), _unseen(first, last)
    is_uncured = any(runs[finding["run"]] is last for finding in findings)
    if (last["failure"] and not first["failure"]) or (last["hung"] and not first["hung"]):
        summary = (
            f"Only the run with fxlab's guard {'hung' if last['hung'] else 'failed'}. Either the job cannot "
            "run twice, or the guard is at fault."
        )
        return (
            "still-at-risk" if is_uncured else "fails-anyway",
            summary,
            [say.RUN_AFRESH, say.REPORT_THE_GUARD],
        )
    if is_uncured and "guarded" not in runs:
        return "at-risk", "Something goes wrong in the job as it is.", advice
    if is_uncured:
        return "still-at-risk", "Something goes wrong even with fxlab's guard installed.", advice
    if last["failure"] or (first["failure"] and not findings):
        advice = ["Fix that, and check again. If it fails only with threads, try processes, or one lock."]
        return "fails-anyway", "The job fails, and the check cannot tie that to a thread bug.", advice
    if not findings:
        return ("no-overlap", unseen, [_how_to_see(last)]) if unseen else _without_findings(first)
    if not all(_was_tried(finding, first, last) for finding in findings):
        summary = (
            "A thread bug showed in the first run. The guard is untested: the run with it never came to the "
            "same situation."
        )
        return "at-risk", summary, [say.RUN_AFRESH, *advice]
    summary = f"A thread bug showed in the first run, and was not seen with fxlab's guard. {unseen}"
    return "needs-guard", summary.strip(), advice


def _was_tried(finding: Finding, first: Run, guarded: Run) -> bool:
    """Whether the guarded run did the kind of work in which the first run had this finding."""
    if finding["kind"] == "checkpoint-mismatch":
        return bool(guarded["checkpoints"])
    if finding.get("generator"):
        return bool(guarded["generator_writes"])
    return all(guarded[count] for count in ("processes", "threads", "spans", "overlaps") if first[count])


def _unseen(first: Run, last: Run) -> str:
    """What of the job the check could not see, as a sentence; or nothing."""
    if not last["processes"]:
        return "None of the job's Pythons was checked, or had the guard."
    gaps = {f"a detector could not attach to {name}" for name in first["unattached"] + last["unattached"]}
    if last["unreached"]:
        gaps.add("it started a Python that fxlab could not reach")
    return f"The check did not see all of the job: {'; '.join(sorted(gaps))}." if gaps else ""


def _how_to_see(run: Run) -> str:
    if run["unreached"] or not run["processes"]:
        return HOW_IT_IS_LOST
    return "This torch, or a library that patches it, differs from those that fxlab knows."


def _without_findings(run: Run) -> Conclusion:
    again = ["This covers only the code and inputs that ran. Check again when they, or torch, change."]
    seen = (
        f"Another thread used torch during {run['overlaps']} of the job's {run['spans']} compiles and traces"
    )
    if run["overlaps"]:
        return "nothing-found", f"{seen}, and no known thread bug showed. {say.NOT_SEEN}", again
    if run["spans"] or run["compile_calls"] or run["stopped"]:
        advice = (
            "Check a run in which a new input is compiled while other threads work. A server needs traffic. "
            "If the job prevents that on purpose, pass `--accept no-overlap`."
        )
        return "no-overlap", f"{seen}, so this proves nothing about those.", [advice]
    if run["threads"]:
        return (
            "nothing-found",
            f"The job compiled nothing, and no known thread bug showed. {say.NOT_SEEN}",
            again,
        )
    return (
        "no-overlap",
        "The job compiled nothing and started no thread, so there was nothing to check.",
        again,
    )


def _findings(name: str, run: Run, other: Run) -> list[Finding]:
    """An error that may have other causes counts only if it goes away with the guard."""
    shared = {failure["what"].partition(":")[0] for failure in other["failures"]}
    found = []
    for failure in run["failures"]:
        if failure["kind"] != "error":
            found.append(failure)
        elif name != "guarded" and failure["what"].partition(":")[0] not in shared:
            known = signature_of(failure.get("error", ""))
            if known and known.hazards and run["threads"]:
                failure.update(kind="race-error", hazards=list(known.hazards))
            if failure["culprit"] or failure["kind"] == "race-error":
                found.append(failure)
    threaded = run["overlaps"] or any(not e["thread"].startswith("MainThread") for e in run["timeline"])
    fails_alone = name != "guarded" and run["failure"] and not other["failure"]
    if not found and fails_alone and run["spans"] and threaded:
        return [{"kind": "failure", "thread": "the job", "what": f"failed: {run['failure']}"}]
    return found


def _distinct(name: str, failures: list[Finding]) -> list[Finding]:
    distinct: dict[object, Finding] = {}
    for failure in failures:
        key = failure["what"], failure.get("line")
        entry = distinct.setdefault(key, {"run": name, **failure, "times": 0, "times_by_thread": Counter()})
        entry["times"] += failure.get("times", 1)
        entry["times_by_thread"][failure["thread"]] += failure.get("times", 1)
    return list(distinct.values())


def of_watch(command: str, processes: list[Result]) -> Result:
    """The `processes` of a watched `command` in the shape of a check. One unheld run earns no verdict."""
    run, first = summarise(processes), processes[0]
    name = "guarded" if run["guarded"] else "as-is" if run["guards"] else "plain"
    findings = _distinct(name, run["failures"])
    advice = advise(findings, {name: run})
    advice.append("A watch leaves overlaps to luck. For a verdict, run `fxlab check` on the job.")
    return Result(
        job=command,
        torch=first.torch,
        detail=first.detail,
        verdict=f"watched: {first.outcome}",
        advice=advice,
        findings=findings,
        runs={name: run},
    )
