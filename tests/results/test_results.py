import csv
import html
import io
import itertools
import json
import re
import socket
import sys
from pathlib import Path

import pytest
from conftest import ROOT

import fxlab
from fxlab import FxlabError, plots, source
from fxlab.experiment.catalogue import FOR_GPUS, SLOW
from fxlab.experiment.shipped_results import recording
from fxlab.experiment.throughput import REMEDIES
from fxlab.intervals import rate_interval, speed_ratio
from fxlab.plots import headline
from fxlab.results import Result, Results
from fxlab.results.guard_hash import guard_hash
from fxlab.results.privacy import scrub

pytestmark = pytest.mark.fast

FIXTURE = ROOT / "tests" / "results" / "stored" / "format-1.json"


def test_format_1_opens_whole(tmp_path):
    results = fxlab.load(FIXTURE)
    assert [(result.remedy, result.outcome) for result in results] == [("none", "crash"), ("guard", "ok")]
    assert results.provenance.startswith("Recorded 2026-12-25 on CPU")
    assert "bystander: RuntimeError" in plots.timeline(results).alt
    results.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("path", sorted(FIXTURE.parent.glob("*.json")), ids=lambda path: path.stem)
def test_what_every_release_stored_opens_whole(path, tmp_path):
    """These are recordings that earlier releases shipped, cut to their first results. Never edit one."""
    results, stored = fxlab.load(path), json.loads(path.read_text())
    results.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == stored
    assert len(results.frame()) == len(stored["results"]) <= len(results.to_csv().splitlines()) - 1
    assert results.provenance.startswith("Recorded")
    if "workload" in results[0]:
        assert "Ktok/s" in plots.throughput(results).alt and "C++ wrapper" in results.provenance
    elif "hazard" in results[0]:
        assert results[0].hazard in plots.grid(results).alt


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_opens(tmp_path, encoding):
    (tmp_path / "saved.json").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert fxlab.load(tmp_path / "saved.json") == fxlab.load(FIXTURE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("", "damaged"),
        ('{"format": 1, "results": [{', "damaged"),
        ("[1]", "not an fxlab results file"),
        ('{"format": 2}', "format 2, newer"),
        ('{"format": 1, "environment": {}, "results": [1]}', "list of objects"),
        ('{"format": 1, "results": []}', "environment"),
    ],
)
def test_a_bad_file_gets_a_clear_message(tmp_path, text, message):
    if text is not None:
        (tmp_path / "bad.json").write_text(text)
    with pytest.raises(fxlab.FxlabError, match=message):
        fxlab.load(tmp_path / "bad.json")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "results.json").write_text("old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fxlab.load(FIXTURE).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_text_stays_text():
    result = Result(
        outcome="crash", detail="=1+1 <b>$x^$", remedy="$a^$", hazard="h", tracebacks={"t": "<script>"}
    )
    assert "<script>" not in result._repr_html_()
    assert "<b>$" not in Results([result])._repr_html_()
    assert next(csv.DictReader(io.StringIO(Results([result]).to_csv())))["detail"].startswith("'=")
    assert "$a^$" in plots.grid(Results([result]))._repr_html_()  # as mathematics it would not render


def test_a_crash_is_drawn_as_a_crash():
    common = {"workload": "attention", "compiles": 1, "eager_calls": 0, "survivors": 3}
    runs = [
        {"remedy": "a", "outcome": "crash", "ktok_s": None},
        {"remedy": "b", "outcome": "ok", "ktok_s": 5.0},
    ]
    axes = plots.throughput(Results({**common, **run} for run in runs)).axes[0]
    assert [bar.get_width() for bar in axes.patches] == [5.0]
    assert "crash in 1 of 1" in [text.get_text() for text in axes.texts]


def test_scrub(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.example.org")
    text = f'"{Path.home()}/a.py" /home/ada/b.py /opt/e/lib/python3.12/site-packages/torch/c.py node7 node70'
    assert scrub({"key": [text]}) == {"key": ['"~/a.py" ~/b.py torch/c.py HOST node70']}


def test_intervals():
    assert rate_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-3)
    runs = [
        {"arm": "a", "seed": 0, "slice_ktok_s": [2, 20, 6]},
        {"arm": "b", "seed": 0, "slice_ktok_s": [1, 10, 3]},
    ]
    assert speed_ratio(Results(runs), "a", "b") == (2, 2, 2, 3, 1)
    unlucky_launch = [{**run, "seed": 1, "slice_ktok_s": [1] * 30} for run in runs]
    assert str(speed_ratio(Results(runs + unlucky_launch), "a", "b")) == "1.50x (1.00 to 2.00, 2 launches)"


@pytest.mark.parametrize("name", [name for name in SLOW if name not in FOR_GPUS])
def test_every_slow_experiment_is_recorded_with_its_origin(name):
    results = fxlab.load(ROOT / "data" / "results" / f"{name}.json")
    assert len(results) > 0
    assert name in results.command.split()
    assert "interrupted" not in results.header
    assert results.environment.keys() >= {"torch", "python", "cpu", "cores", "gpus"}


def test_source_is_found_by_syntax_with_true_line_numbers(tmp_path):
    (tmp_path / "m.py").write_text("# def run():\n\nclass A:\n    def run(self):\n        return '<b>'\n")
    listing = source.find("run", "m.py", tmp_path)
    assert (listing.shown, listing.lines_with("return")) == ((4, 5), [5])
    assert "&lt;b&gt;" in listing._repr_html_()
    with pytest.raises(fxlab.FxlabError, match=r"did you mean A\.run"):
        source.find("A.rnu", "m.py", tmp_path)


def test_a_slip_in_python_gets_a_message_that_names_it(tmp_path):
    results = Results([{"hazard": "nested-trace", "remedy": "none", "outcome": "ok"}])
    slips = {
        "unknown key 'remdy'": lambda: results.where(remdy="none"),
        r"absent/r\.json: No such file": lambda: results.save(tmp_path / "absent" / "r.json"),
        "not a plain file": lambda: results.save(tmp_path),
        "fxlab.bench returns; these results have no 'workload'": lambda: plots.throughput(results),
        "fxlab.matrix returns, not a Result": lambda: plots.grid(results[0]),
        "no results to draw": lambda: plots.grid(results.where(remedy="guard")),
        "no timeline": lambda: plots.timeline([]),
    }
    for message, slip in slips.items():
        with pytest.raises(FxlabError, match=message):
            slip()


def test_a_timeline_draws_events_in_order_with_no_label_on_another():
    events = [
        {
            "t": t,
            "thread": f"thread-{t % 3}",
            "kind": "mark",
            "what": f"event {t} " + "word " * 30,
            "flag": False,
        }
        for t in (3, 1, 2, 0, 4)
    ]
    wide = plots.timeline({"timeline": events}, "Order")
    for plot in (wide, wide.for_a_phone()):
        plot.draw_without_rendering()
        labels = plot.axes[0].texts
        assert [label.get_text().split()[2] for label in labels] == list("01234")
        boxes = [label.get_window_extent() for label in labels]
        assert all(upper.y0 >= lower.y1 for upper, lower in itertools.pairwise(boxes))
        assert all(box.x1 <= plot.bbox.x1 for box in boxes)


def test_the_recorded_headline_has_every_remedy_with_torchs_defaults():
    runs = recording("headline-auto")
    assert {run.remedy for run in runs} >= set(REMEDIES)
    assert {(run.dynamic, run.cpp_wrapper, run.recompile_limit) for run in runs} == {("auto", False, 8)}


def test_the_headline_chart_groups_the_remedies_and_its_bars_are_the_stored_speeds():
    runs, hazards = recording("headline-auto").where(seed=0), recording("whole-grid").where(torch="2.11.0")
    groups = {run.arm: headline.judge(run, hazards) for run in runs}
    safe = {arm for arm, (group, _) in groups.items() if group == "Survives"}
    assert safe - {"a graph per thread"} == {"guard", "guard, release_gil", "processes"}
    assert "cases stay open" in groups["guard"][1]
    assert groups["force-compile"] == ("Survives, but unsafe", "turns off torch's safety check")
    assert groups["module-proxy"] == ("Threads die", "2 of 3 threads die")
    bars = headline.remedies(runs, hazards, "Remedies").axes[0].patches
    assert sorted(bar.get_width() for bar in bars) == sorted(run.ktok_s for run in runs if run.ktok_s)
    untried = Result(runs.where(arm="guard")[0], remedy="a file of the user's")
    assert headline.judge(untried, hazards)[0] != "Survives"


def test_a_listing_is_readable_without_styles():
    markup = source.find("Tracer.trace").focus("global _is_fx_tracing_flag")._repr_html_()
    lines = html.unescape(re.sub("<[^<>]*>", "", markup)).splitlines()
    assert len(lines) >= 5
    assert [line.split()[1:] for line in lines if re.match(r" *\d+>", line)] == [
        ["global", "_is_fx_tracing_flag"]
    ]


def test_a_table_of_figures_reaches_the_csv():
    rows = list(csv.DictReader(io.StringIO(recording("overhead").to_csv())))
    assert len(rows) > 10 and all(float(row["ratio"]) > 0 for row in rows)
    census = recording("census")
    assert [row["name"] for row in csv.DictReader(io.StringIO(census.to_csv())) if row["name"]] == [
        change["name"] for result in census for change in result.changed
    ]
    assert Results([{"stops": [{"part": "FX"}, {"part": "dynamo"}]}]).to_csv().split() == [
        "part",
        "FX",
        "dynamo",
    ]


def test_too_large_a_file_is_refused_unread(tmp_path):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(8 << 30)
    with pytest.raises(FxlabError, match="too large"):
        fxlab.load(tmp_path / "large.json")


def test_results_of_another_guard_say_so():
    results = Results([{"remedy": "guard"}])
    assert "another version" not in results.provenance
    results.header["guard"] = "older"
    assert "made with another version of the guard" in results.provenance


@pytest.mark.parametrize("name", ["overhead", "matching-processes"])
def test_the_readmes_figures_are_of_todays_guard(name):
    assert "another version" not in recording(name).provenance, f"run `make record ARGS={name}`"


def test_only_code_changes_the_guards_hash(tmp_path, monkeypatch):
    def hash_of(text):
        (tmp_path / "guard" / "patch.py").write_text(text)
        return guard_hash.__wrapped__()

    (tmp_path / "guard").mkdir()
    monkeypatch.setattr(sys.modules[guard_hash.__module__], "PACKAGE", tmp_path)
    plain = hash_of("def f(x):\n    if x:\n        g(0)\n    g('#')\n")
    assert hash_of('"""A."""\ndef f(x):  # b\n    "C."\n    if x:\n        g(\n0)\n\n    g("#")') == plain
    assert hash_of("def f(x):\n    if x:\n        g(0)\n        g('#')\n") != plain
    assert hash_of("def f(x):\n    if x:\n        g(None)\n    g('#')\n") != plain
    assert hash_of("def f(x):\n    if x:\n        g(0)\n    g('# d')\n") != plain
