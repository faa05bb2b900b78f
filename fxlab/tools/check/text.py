"""A check's result in words: for the terminal, and in parts for a page or a notebook."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ...results import Result
from ...results.privacy import without_escape_codes
from ..watch.accepting import rule_for
from ..watch.messages import headline
from .explanations import EXPLANATIONS, METHOD, Explanation
from .shapes import Finding, Run


def finding(found: Finding) -> tuple[str, list[str]]:
    """What happened, and where each thread was."""
    threads = ", ".join(f"{count} on {name}" for name, count in found.get("times_by_thread", {}).items())
    times = f" ({found['times']} times: {threads})".replace(": )", ")") if found["times"] > 1 else ""
    places = []
    for name, prefix in (("thread", ""), ("culprit", "culprit_"), ("other", "other_")):
        line, submitted = found.get(f"{prefix}line"), found.get(f"{prefix}submitted_at")
        verb = found.get(f"{prefix}line_is", "was")
        places += [f"{found[name]} {verb} at {line}"] if line and line != submitted else []
        places += [f"{found[name]} was running a task submitted at {submitted}"] if submitted else []
    accepted = " This is accepted." if found.get("accepted") else ""
    return headline(found, alone=found.get("is_unexplained", False)) + times + accepted, places


def by_kind(result: Result) -> Iterator[tuple[Explanation, list[Finding]]]:
    """A check's findings, and then the job's other errors, each kind with its explanation."""
    everything = [*result["findings"], *result.get("errors", [])]
    for kind in dict.fromkeys(found["kind"] for found in everything):
        yield EXPLANATIONS[kind], [found for found in everything if found["kind"] == kind]


def own_guard(result: Result) -> str:
    """Which guard the job installed for itself, if a run could tell."""
    if "as-is" not in result["runs"]:
        return ""
    sentences = [
        f"The job installed `{guard['package']}`. Options: {', '.join(guard['options']) or 'none'}. "
        f"Patches applied: {', '.join(guard['patches']) or 'none'}. "
        f"Patches missing: {', '.join(guard['missing']) or 'none'}."
        for guard in result["runs"]["as-is"]["guards"]
    ]
    return " ".join(sentences) or "The job installed no guard."


def own_output(run: Run) -> list[str]:
    """The last lines that the job printed, without fxlab's."""
    return [
        line
        for line in run.get("printed", "").splitlines()
        if not line.startswith(("fxlab watch:", "fxlab:"))
    ]


def for_terminal(result: Result) -> str:
    lines = [f"{result['verdict']}: {result['detail']}", *filter(None, [own_guard(result)])]
    for explanation, found_together in by_kind(result):
        lines += ["", f"{explanation.title}. {explanation.cost}"]
        for found in found_together:
            what, places = finding(found)
            lines += [f"  In the {found['run']} run, {what}", *(f"    {place}" for place in places)]
            if found.get("accepted") is False:
                lines.append(f"    If this is meant to be so: --accept {shlex.quote(rule_for(found))}")
    for name, run in result["runs"].items():
        if stacks := run["tracebacks"].get("every thread"):
            lines += ["", f"Every thread's stack, in the {name} run:", stacks]
        if ending := run.get("ending"):
            lines += ["", f"The {name} run failed: {ending}. The end of its output:", *own_output(run)[-15:]]
    lines += ["", *(f"Next: {step}" for step in result["advice"]), "", METHOD]
    return without_escape_codes("\n".join(lines))
