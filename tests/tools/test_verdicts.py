"""What a check concludes from two runs, and what it lets a team accept."""

import json
import re
import sys

import pytest
from conftest import ROOT, fxlab, run_python
from jobs import HEAD

from fxlab import FxlabError
from fxlab.results import Result
from fxlab.tools.check import page, runs, verdicts
from fxlab.tools.check.runs import check

SCRIPTS = ROOT / "tests" / "tools" / "scripts"
BUSY = {"processes": 1, "threads": 2, "spans": 1, "overlaps": 1, "checkpoints": 1, "generator_writes": 1}
RACE = {"kind": "race-error", "thread": "a", "what": "raised", "line": "/app/train.py:12: step(a/b)"}
SEED = {
    "kind": "seed-clash",
    "thread": "a",
    "what": "seeded",
    "line": "data.py:3: seed()",
    "generator": "cpu",
}
GRADIENT = {**SEED, "kind": "checkpoint-mismatch"}
HANG = {"kind": "hang", "thread": "the job", "what": "hung"}


def run(*failures, **changes):
    empty = {**verdicts.summarise([]), "failure": "", "hung": False, "stopped": False}
    return {**empty, **BUSY, "failures": list(failures), **changes}


def judged(plain, guarded, accept=()):
    return Result(verdicts.judge({"plain": plain, "guarded": {**guarded, "guarded": True}}, accept))


@pytest.mark.fast
@pytest.mark.parametrize(
    ("finding", "lacking"), [(RACE, "overlaps"), (SEED, "generator_writes"), (GRADIENT, "checkpoints")]
)
def test_the_guard_gets_credit_only_for_a_situation_that_it_met(finding, lacking):
    assert judged(run(finding), run()).verdict == "needs-guard"
    untested = judged(run(finding), run(**{lacking: 0}))
    assert (untested.verdict, "guard is untested" in untested.summary) == ("at-risk", True)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("plain", "guarded", "word"),
    [
        (run(RACE), run(failure="it exited"), "failed"),
        (run(RACE), run(HANG, failure="it hung", hung=True), "hung"),
        (run(RACE, failure="it exited"), run(HANG, failure="it hung", hung=True), "hung"),
    ],
)
def test_a_failure_of_the_guarded_run_alone_comes_first_and_the_guard_is_not_advised(plain, guarded, word):
    result = judged(plain, guarded)
    assert result.summary.startswith(f"Only the run with fxlab's guard {word}")
    assert "install()" not in str(result.advice) and verdicts.exit_status(result) != 0


@pytest.mark.fast
@pytest.mark.parametrize(("hazards", "is_late"), [(["compile-vs-call"], True), ([], False)])
def test_an_error_of_the_guards_own_is_not_put_down_to_a_late_install(hazards, is_late):
    advice = verdicts.judge({"as-is": run({**RACE, "hazards": hazards}, guarded=True)})["advice"]
    assert ("installed before any thread" in str(advice), "one lock" in advice[-1]) == (is_late, True)


@pytest.mark.fast
def test_a_seed_clash_gets_one_line_to_paste_and_it_has_own_rng():
    assert re.findall(r"install\(.*?\)", str(judged(run(RACE, SEED), run(SEED)).advice)) == [
        "install(own_rng=True)"
    ]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("rules", "status"),
    [
        (["race-error:train.py:12", "seed-clash:data.py"], 0),
        (["race-error:*", "seed-clash:d*.py:3"], 0),
        (["race-error:train.py:12"], 1),
        (["race-error:train.py:1", "seed-clash:data.py"], 1),
        (["race-error:data.py", "seed-clash:data.py"], 1),
        (["no-overlap"], 1),
    ],
)
def test_what_is_accepted_is_listed_and_anything_else_fails(rules, status):
    result = judged(run(RACE), run(SEED), rules)
    assert (verdicts.exit_status(result), len(result.findings)) == (status, 2)


@pytest.mark.fast
@pytest.mark.parametrize("blind", [{"processes": 0}, {"unattached": ["f"]}, {"unreached": ["python -I"]}])
def test_accepting_no_overlap_does_not_cover_a_job_that_was_not_seen(blind):
    assert verdicts.exit_status(judged(run(overlaps=0), run(overlaps=0), ["no-overlap"])) == 0
    assert verdicts.exit_status(judged(run(overlaps=0), run(overlaps=0, **blind), ["no-overlap"])) == 3


@pytest.mark.fast
@pytest.mark.parametrize("rule", ["seed-clash", "sead-clash:train.py", "at-risk"])
def test_a_rule_needs_a_known_kind_and_a_place(rule):
    with pytest.raises(FxlabError, match="KIND:FILE:LINE"):
        check(["true"], accept=[rule])


def test_a_job_that_prevents_overlap_on_purpose_can_pass():
    done = fxlab("check", "--as-is", "--accept", "no-overlap", SCRIPTS / "compiles_while_actors_wait.py")
    assert (done.returncode, done.stdout.partition(":")[0]) == (0, "no-overlap")


def test_the_rule_that_the_terminal_offers_accepts_that_finding(script):
    job = script(re.sub("fast = .*", "", HEAD) + "beside(random.random, lambda: random.seed(1))")
    before = fxlab("check", "--as-is", job)
    (rule,) = re.findall(r"--accept (\S+)", before.stdout)
    after = fxlab("check", "--as-is", "--accept", rule, job)
    assert (before.returncode, after.returncode, "This is accepted" in after.stdout) == (1, 0, True)


def test_the_timeline_shows_the_race_and_not_an_error_that_the_job_handled():
    found = check([str(SCRIPTS / "handles_an_error_first.py")], as_is=True)
    (plot,) = page.timelines(page.contents(found))
    assert "Detected that you are using FX" in plot.alt and "FileNotFoundError" not in plot.alt


def test_the_page_gives_the_places_of_a_hang(script, tmp_path, monkeypatch):
    job = script("""
        import pathlib, threading, torch
        def wait():
            pathlib.Path("started").touch(), threading.Event().wait(600)
        (thread := threading.Thread(target=wait)).start()
        thread.join()
    """)
    monkeypatch.setattr(runs, "IDLE_SECONDS", 2)
    busy, started = iter(range(0, 10**6, 10)), (tmp_path / "started").exists
    monkeypatch.setattr(runs.usage, "cpu_seconds", lambda _: -10 if started() else next(busy))
    shown = page.show(check([str(job)], folder=tmp_path, as_is=True)).data
    assert all(part in shown for part in ("it hung", "script.py:4", "script.py:6"))


def test_check_and_triage_need_nothing_but_torch(script):
    """Every other dependency of fxlab's is made to look absent."""
    absent = "charset_normalizer cloudpickle IPython matplotlib nbconvert pandas papermill pygments uv"
    launcher = script(
        f"import sys\nsys.modules.update(dict.fromkeys({absent.split()}))\n"
        "from fxlab.cli import main\nsys.exit(main())",
        "launcher.py",
    )
    done = run_python(sys.executable, launcher, "check", "--as-is", "--json", script("raise KeyError"))
    assert json.loads(done.stdout)["results"][0]["verdict"] == "fails-anyway"
    done = run_python(sys.executable, launcher, "triage", ROOT / "data" / "logs" / "cache_dropped.log")
    assert (done.returncode, "stale-graph" in done.stdout) == (0, True)
