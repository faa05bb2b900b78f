"""From the records of a job's plain and guarded runs, to one verdict and what to do about it."""

from __future__ import annotations

from typing import Any

from ..errors import FxlabError
from ..results import Result, Results

Run = dict[str, Any]
EXIT_STATUS = {"needs-guard": 1, "still-at-risk": 1, "nothing-found": 0, "no-overlap": 3, "fails-anyway": 3}
ADD_THE_GUARD = (
    "Add `import fxlab.guard; fxlab.guard.install()` before your threads start, in each process; "
    "or start the job with `fxlab exec`."
)
# For what the guard does not fix.
WAYS_ROUND = {
    "checkpoint-mismatch": "Threads on one device share its generator, so a checkpoint cannot replay "
    "dropout. Give each thread its own device or process, keep dropout out of checkpointed blocks, "
    "or make the mask from a seed that is an argument of the block, as in "
    "data/cases/checkpoint_dropout_way_round.py.",
    "setting-left": "That setting is the whole process's. Set it once, before threads start, or put one lock "
    "round every block that changes it (`sdpa_kernel`, `from_pretrained` with a dtype).",
    "eager": "Raise `torch._dynamo.config.recompile_limit` in each thread, or compile with `dynamic=True`; "
    'TORCH_LOGS="recompiles" lists the causes. If `suppress_errors` is on, turn it off to see the error.',
    "reset": "Call `torch.compiler.reset()` only while no other thread runs compiled code.",
    "hang": "Read the stacks for what the compile waits on. Finish imports before threads start, and do not "
    "let a compile wait for another thread's compile.",
    "failure": "Read the end of the guarded run's output. If the job cannot be run twice in a row, clear "
    "what the first run leaves. Otherwise the guard may be at fault: please report it.",
}
OTHERWISE = "The guard does not cover this. Put one lock round the lines named, or use processes."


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
        "failures": [named({"kind": "error", **f}, p) for p in processes for f in p.failures] + limits,
        "tracebacks": {name: text for p in processes for name, text in p.tracebacks.items()},
        "timeline": [named(event, process) for process in busy for event in process.timeline],
    }


def judge(plain: Run, guarded: Run) -> dict[str, Any]:
    findings = _findings("plain", plain, guarded) + _findings("guarded", guarded, plain)
    left = [finding["kind"] for finding in findings if finding["run"] == "guarded"]
    overlaps = f"{plain['overlaps']} of its {plain['spans']} compiles and traces"
    if left:
        verdict, detail = "still-at-risk", "Something goes wrong even under the guard."
        advice = [WAYS_ROUND.get(kind, OTHERWISE) for kind in dict.fromkeys(left)]
        advice += [ADD_THE_GUARD] * any(finding["kind"] not in left for finding in findings)
    elif failure := guarded["failure"] or (not findings and plain["failure"]):
        verdict, detail = "fails-anyway", f"The job fails, and no known race explains it: {failure}"
        advice = ["Fix that, and check again. If it needs threads to fail, see the limits in docs/guard.md."]
    elif findings:
        verdict, detail = "needs-guard", "Something went wrong without the guard, and nothing did with it."
        advice = [ADD_THE_GUARD]
    elif unreached := plain["unreached"] + guarded["unreached"]:
        verdict, detail = "no-overlap", f"A part of the job ran where fxlab could not see it: {unreached[0]}"
        advice = ["Check that command by itself, or start it with the job's environment and no -E, -I or -S."]
    elif plain["overlaps"]:
        verdict, detail = "nothing-found", f"Another thread used torch beside {overlaps}; nothing went wrong."
        advice = ["This covers only the code and inputs that ran. Check again when they, or torch, change."]
    else:
        verdict, detail = (
            "no-overlap",
            f"Another thread used torch beside {overlaps}, so this proves nothing.",
        )
        advice = [
            "Check a run in which a new shape arrives while other threads work. A server needs traffic."
        ]
    if verdict == "needs-guard" and plain["guarded"]:
        advice = ["The job has the guard by its end. Install it sooner: before any thread starts."]
    return {"verdict": verdict, "detail": detail, "advice": advice, "findings": findings}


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
        found = [
            {"kind": "failure", "thread": "The job", "what": f"failed in this run only: {run['failure']}"}
        ]
    distinct: dict[object, dict[str, Any]] = {}
    for failure in found:
        first = distinct.setdefault(
            (failure["what"], failure.get("line")), {"run": name, **failure, "times": 0}
        )
        first["times"] += 1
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
    advice += [WAYS_ROUND[kind] for kind in kinds if kind in WAYS_ROUND]
    advice += ["A watch leaves overlaps to luck. For a verdict, run `fxlab check` on the job."]
    about = {"job": stored.command, "torch": stored[0].torch, "detail": stored[0].detail}
    return Result(
        about, verdict=f"watched: {stored[0].outcome}", advice=advice, findings=findings, runs={name: run}
    )
