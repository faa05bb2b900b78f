import json

import pytest
from conftest import ROOT, SLOW, fxlab
from jobs import AT_RISK, CORRECT, HEAD

from fxlab import FxlabError, ledger, load
from fxlab.experiment.checks import check, open_record
from fxlab.experiment.scripts import cases

EXAMPLES = ROOT / "data" / "examples"
OPEN = sorted({entry["script"] for entry in ledger.entries() if entry["state"] == "open"})
KNOWN = {"sdpa_kernel_left_behind": "setting-left", "compile_during_import": "hang"}


def checked(path, **options):
    return check([str(path)], **options)[0]


def kinds(result, run):
    return {finding["kind"] for finding in result.findings if finding["run"] == run}


def test_a_lucky_server_needs_the_guard_and_gets_a_page(tmp_path):
    done = fxlab("check", "--json", "-o", tmp_path, "lucky_server.py", cwd=EXAMPLES)
    assert "twice" in done.stderr.splitlines()[0]
    (result,) = json.loads(done.stdout)["results"]
    assert (done.returncode, result["verdict"]) == (1, "needs-guard"), done.stderr
    first = result["findings"][0]
    assert first["culprit"] not in (None, first["thread"])
    assert first["line"].startswith("lucky_server.py:8: score = ")
    page = (tmp_path / "check.html").read_text()
    assert all(part in page for part in ("needs-guard", "lucky_server.py:8", "fxlab.guard.install()"))
    assert (page.count("<img"), str(tmp_path) in page) == (2, False)
    assert load(tmp_path / "check.json")[0].verdict == "needs-guard"


def test_dropout_trainers_are_still_at_risk():
    result = checked(EXAMPLES / "dropout_trainers.py")
    assert (result.verdict, kinds(result, "guarded")) == ("still-at-risk", {"checkpoint-mismatch"})
    assert "dropout_trainers.py:15: checkpoint(" in result.findings[-1]["line"]


@pytest.mark.parametrize("name", CORRECT if SLOW else list(CORRECT)[1::3])
def test_a_correct_job_raises_no_alarm(script, name):
    result = checked(script(HEAD + CORRECT[name][1]))
    assert (result.verdict, result.findings) == (CORRECT[name][0], []), result.detail


@pytest.mark.parametrize("name", AT_RISK)
def test_a_job_that_exits_0_is_found_out(script, name):
    verdict, kind, text = AT_RISK[name]
    result = checked(script(HEAD + text))
    assert (result.verdict, kinds(result, "plain")) == (verdict, {kind}), result.findings


@pytest.mark.parametrize("name", OPEN if SLOW else ["sdpa_kernel_left_behind"])
def test_what_fails_guarded_never_gets_nothing_found(name):
    result = checked(cases()[name])
    assert result.verdict != "nothing-found"
    assert name not in KNOWN or KNOWN[name] in kinds(result, "guarded")


def test_a_job_that_fails_by_itself(script):
    done = fxlab("check", script("raise KeyError('no data')"))
    assert (done.returncode, done.stdout.split(":")[0], "no data" in done.stdout) == (3, "fails-anyway", True)


def test_seconds_end_a_server_without_calling_that_a_failure(script):
    result = checked(script("import time; time.sleep(600)"), seconds=1)
    assert (result.verdict, result.runs["plain"]["stopped"]) == ("no-overlap", True)


def test_bad_requests_are_refused_before_the_job_runs(script, tmp_path):
    path = script(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "check.html").write_text("mine")
    for words, message in (
        (["--seconds", "0", path], "above 0"),
        (["-o", tmp_path, path], "not written by fxlab"),
        (["--python", "absent", path], "not an executable"),
        (["pytest"], "-m pytest"),
        ([], "needs a script"),
    ):
        done = fxlab("check", *words)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FxlabError, match="not a check or a watch record"):
        open_record(ROOT / "data" / "results" / "versions.json")
