"""One report runs the notebooks through papermill. These tests read it, and open it in a browser."""

import csv
import html
import json
import re
from pathlib import Path
from urllib.parse import unquote, urlparse

import nbformat
import pytest
from conftest import ROOT, fxlab
from nbconvert.filters.strings import clean_html

from fxlab import load
from fxlab.experiment.scripts import run_script
from fxlab.report.refresh import stamp
from fxlab.results.privacy import scrub

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# The throughput notebook takes nearly as long as all the rest, so test_throughput.py runs it, smaller.
RUN = [path.stem for path in NOTEBOOKS if path.stem != "07_throughput"]
COMMAND = ["report", *RUN, "--profile", "quick", "--device", "cpu"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    done = fxlab(*COMMAND, cwd=folder, timeout=2400)
    assert done.returncode == 0, done.stderr
    return folder / "reports"


@pytest.fixture(scope="module")
def found(report):
    return lambda name: load(report / "results" / f"{name}.json")


@pytest.mark.fast
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_committed_with_parameters_and_with_the_outputs_of_its_own_code(path):
    notebook = nbformat.read(path, 4)
    assert notebook.metadata.fxlab.stamp == stamp(notebook), "run `make notebooks`"
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in notebook.cells) == 1
    assert not re.search(r"(?<![\w/+…~])/(home|root|tmp|work|usr|opt)/\w", path.read_text())


@pytest.mark.fast
def test_the_stamp_notices_a_change_and_the_notebooks_are_small():
    notebook = nbformat.read(NOTEBOOKS[2], 4)
    next(cell for cell in notebook.cells if cell.cell_type == "code").source += "\n1"
    assert stamp(notebook) != notebook.metadata.fxlab.stamp
    assert sum(path.stat().st_size for path in NOTEBOOKS) < 6e6


@pytest.mark.fast
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_sanitizer_prints_no_stored_tag_as_text_but_the_folds(path):
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
    markup = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    used, kept = (set(re.findall(r"<(\w+)", text)) for text in (markup, clean_html(markup)))
    assert used - kept <= {"details", "summary"}


def test_the_cell_for_a_bug_report_is_the_script_that_runs_guarded(found):
    script = (ROOT / "data" / "examples" / "race.py").read_text().strip()
    assert "fxlab" not in script
    assert f"%%in_its_own_process\n{script}" in [cell.source for cell in nbformat.read(NOTEBOOKS[2], 4).cells]
    assert [result.outcome for result in found("guarded-race")] == ["crash", "ok"]


def test_the_edits_to_that_cell_that_a_reader_will_make():
    script = (ROOT / "data" / "examples" / "race.py").read_text()
    new_shape = script.replace('returned", warm(torch.ones(2))', 'returned", warm(torch.ones(3, 3))')
    assert "returned tensor([[" in run_script(new_shape, "guard").printed
    no_trace = run_script(script.replace('"aot_eager"', '"eager"'), timeout=30)
    assert (no_trace.outcome, no_trace.detail) == ("unavailable", "the compile never reached the gate")


VERDICTS = {
    "confirmed": [
        "One thread's compile",
        "The flag is at",
        "The check is",
        "Varying lengths",
        "Triton's",
        "force-compile keeps",
        "A cache warmed",
        "A lock around first",
        "A lock around every",
        "1:",
        "2:",
        "3:",
        "4:",
        "5:",
        "Doubt: the flag",
        "Doubt: 6 loses",
        "Doubt: other code",
        "CUDA graph trees",
        "On GPUs it loses",
        "cu130",
    ],
    "refuted": [
        "That is because",
        "A warm-up of one",
        "Dropping torch.compile",
        "6:",
        "Doubt: 6 fails",
        "Three lines",
        "eval_frame caches",
    ],
    "possible, on our guess at the code": ["A warm-up inside", "A lock in the training"],
    "not shown": ["It ran well"],
    "not reproduced": ["After 6", "It can cost"],
}


def test_findings(found):
    expected = {start: verdict for verdict, starts in VERDICTS.items() for start in starts}
    rows = found("claims")
    assert {
        start: row.verdict.partition(" (recorded on")[0]
        for row in rows
        for start in expected
        if row.claim.startswith(start)
    } == expected
    assert len(rows) == len(expected)
    assert "dynamic=False" in rows.where(claim="It can cost several times the speed")[0].ran


def test_source(found):
    assert [use.line for use in found("flag-uses").where(role="writes", function="Tracer.trace")] == [
        781,
        907,
    ]
    functions = [frame.function for frame in found("call-stack")]
    assert functions[0].endswith("compile_wrapper")
    assert functions[-1] == "Tracer.trace"


def test_race(found):
    assert [result.outcome for result in found("repeats")] == ["crash"] * 10 + ["ok"] * 10
    assert found("drafters-forced")[0].tracebacks.keys() == {"drafter-1", "drafter-2"}
    assert found("attention-check")[0].gradient_error < 1e-5


def test_strategies(found):
    working = found("strategies").where(hazard="compile-vs-call", outcome="ok")
    assert {result.remedy for result in working} == {"disable-check", "patch-trace"}
    landings = {result.landing for result in found("variants").where(hazard="compile-vs-call", outcome="ok")}
    assert landings == {"before-import, parent rebound", "after-import, parent rebound"}


def test_the_small_fix(found):
    stopped = {run.hazard for run in found("small-fix").where(remedy="small_fix", outcome="ok")}
    assert stopped == {"compile-vs-call", "compile-vs-compile", "nested-trace"}


def test_the_report_to_paste_has_its_parts_and_a_script_that_shows_the_bug(report):
    page = html.unescape((report / "09_torch_versions.html").read_text())
    pasted = page[page.index("# Dropout stays on") :].partition("</pre>")[0]
    assert re.findall(r"\*\*(\w+):", pasted) == ["Versions", "Expected", "Got", "Cause", "Fix"]
    assert "dropout stays on" in run_script(pasted.split("```")[1].removeprefix("python")).detail


@pytest.mark.fast
def test_the_table_of_fixes_is_the_same_in_all_three_places():
    def rows(text):
        return re.search(r"(?m)^\| fix \|.*\n(\|.*\n)+", text)[0].replace("notebooks/", "")

    front_page = ROOT / "fxlab" / "pages" / "templates" / "index.html"
    opening = nbformat.read(NOTEBOOKS[0], 4).cells[0].source
    assert rows((ROOT / "README.md").read_text()) == rows(opening) == rows(front_page.read_text())


def test_workarounds(found):
    survive = {result.remedy for result in found("workarounds").where(hazard="compile-vs-call", outcome="ok")}
    assert survive == {"lock-every-call", "force-compile"}


def test_census(found):
    temporary = {change["name"] for change in found("census")[0].changed if change["restored"]}
    assert "torch.fx._symbolic_trace._is_fx_tracing_flag" in temporary


def test_fix(found):
    assert [result.outcome for result in found("sweep-live")] == ["crash", "ok"]


def test_seeds_and_the_gil(found):
    serial, guarded, shared = (result.losses for result in found("seeded-threads"))
    assert guarded == serial != shared
    assert [(run.release_gil, run.outcome) for run in found("gil")] == [(False, "ok")] * 2 + [(True, "ok")]


def test_crash_log(found):
    assert {row.verdict for row in found("triage")} == {"thread-bug", "unknown", "not-a-race", "inconclusive"}
    races = [failure for failure in found("watched")[0].failures if failure["kind"] == "race-error"]
    assert races and all(failure["culprit"] not in (None, failure["thread"]) for failure in races)


def test_results_come_as_json_and_csv_and_name_nobody(report):
    assert {path.stem for path in report.glob("results/*.json")} == {
        path.stem for path in report.glob("results/*.csv")
    }
    for path in [*report.glob("*.html"), *report.glob("results/*"), report / ".fxlab-report.json"]:
        text = re.sub(r"base64,[\w+/=]+", "", path.read_text())
        assert not re.search(rf"{Path.home()}/|{ROOT}|/tmp/\w", text), path
        words = re.sub(r"(?s)<style>.*?</style>|<[^<>]*>", " ", text)
        assert scrub(words) == words, path
    for name, column in (
        ("seeded-threads", "loss"),
        ("call-stack", "function"),
        ("sweep-live", "warm call"),
        ("census", "name"),
    ):
        rows = list(csv.DictReader((report / "results" / f"{name}.csv").open()))
        assert len(rows) > 10 and all(row[column] for row in rows)
    stored = json.loads((report / "results" / "race.json").read_text())
    assert stored["command"] == " ".join(["fxlab", *COMMAND])


@pytest.mark.parametrize("name", ["index", *RUN])
def test_page_in_a_browser_at_phone_width(report, browser, name):
    page, trouble = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url)
    )
    page.goto((report / f"{name}.html").as_uri())
    assert trouble == []
    urls = map(urlparse, page.eval_on_selector_all("a", "all => all.map(a => a.href)"))
    targets = [(Path(unquote(url.path)), unquote(url.fragment)) for url in urls if url.scheme != "https"]
    for file, place in targets:
        assert file.exists() and (not place or f'id="{place}"' in file.read_text()), (file, place)
    images = page.eval_on_selector_all("img", "all => all.map(i => [i.alt.length, i.naturalWidth])")
    assert all(alt > 20 and width > 0 for alt, width in images)
    assert images or name[:2] in ("01", "05")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    # Each chart is the narrow drawing, whole, and large enough for its 8 pt type to be 10 px.
    charts = page.eval_on_selector_all(
        "img",
        "all => all.map(i => [i.currentSrc == i.src, i.naturalWidth, i.x + i.width, i.width])",
    )
    for is_wide, natural_width, right, width in charts:
        assert (is_wide, right <= 390) == (False, True)
        assert 8 / 72 * 200 * width / natural_width >= 10
    if name == "index":
        assert page.get_by_text("Upgrade torch").evaluate("e => e.getBoundingClientRect().bottom") < 800
        assert {file.stem for file, _ in targets} >= set(RUN)
    page.close()
