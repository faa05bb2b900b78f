"""The report's machinery, on notebooks small enough to fail on purpose."""

import json
import resource
import signal
import socket
import subprocess
import sys

import nbformat
import psutil
import pytest
from conftest import ROOT, fxlab, run_python
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from fxlab import load
from fxlab.notebook.lab import Lab
from fxlab.notebook.parameters import validate
from fxlab.processes.jobs import wait_until
from fxlab.report import execute
from fxlab.report.jupyter import shipped_notebooks
from fxlab.report.schedule import untimed
from fxlab.report.sharing import share_notebook


@pytest.fixture
def notebook(tmp_path):
    def write(name, *code):
        cells = [new_markdown_cell(f"# About {name}\n\nSee [good](good.ipynb)."), *map(new_code_cell, code)]
        nbformat.write(
            new_notebook(cells=cells, metadata={"language_info": {"name": "python"}}),
            tmp_path / f"{name}.ipynb",
        )
        return tmp_path / f"{name}.ipynb"

    return write


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_failures_show_and_do_not_stop_the_rest(notebook, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "mine.txt").write_text("keep")
    (decoy := tmp_path / "jupyter" / "kernels" / "python3").mkdir(parents=True)
    (decoy / "kernel.json").write_text('{"argv": ["false"], "display_name": "decoy", "language": "python"}')
    paths = [
        notebook("bad", "raise KeyError('<planted>')", "1"),
        notebook("quits", "import sys; sys.exit(0)", "1"),
        notebook("dies", "import os; os._exit(1)"),
        notebook("good", "6 * 7"),
    ]
    done = fxlab("report", *paths, "-o", out, env={"JUPYTER_PATH": str(tmp_path / "jupyter")})
    assert done.returncode == 1
    assert "failed: bad, quits, dies" in done.stderr
    assert all("&lt;planted&gt;" in (out / name).read_text() for name in ("index.html", "bad.html"))
    assert ">42<" in (out / "good.html").read_text()

    before = contents(out)
    slow = notebook("slow", f"open({str(tmp_path / 'started')!r}, 'w').close(); import time; time.sleep(600)")
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        process = subprocess.Popen([sys.executable, "-m", "fxlab", "report", slow, "-o", out])
        assert wait_until((tmp_path / "started").exists, 120)
        process.send_signal(number)
        assert process.wait(120) == status
        assert (contents(out), [path for path in out.iterdir() if path.is_dir()]) == (before, [])
        (tmp_path / "started").unlink()

    assert fxlab("report", paths[-1], "--single-file", "-o", out).returncode == 0
    assert_nothing_is_lost(before, out)
    page = (out / "index.html").read_text()
    assert all(part in page for part in ('href="#good"', 'id="good"', ">42<"))
    assert ('id="bad"' in page, str(tmp_path.name) in page) == (False, False)


def assert_nothing_is_lost(before, folder):
    now = contents(folder)
    for path, data in before.items():
        if path.name == "index.html":
            assert data in now.values()
        elif path.name != ".fxlab-report.json":
            assert now[path] == data


def test_a_report_into_an_older_releases_folder_loses_nothing(notebook, tmp_path):
    (out := tmp_path / "out").joinpath("results").mkdir(parents=True)
    names = ["index.html", "03_six_strategies.html", "results/race.json"]
    for name in names:
        (out / name).write_text(f"the old {name}")
    (out / ".fxlab-report.json").write_text(json.dumps({"files": names}))
    before = contents(out)
    for _ in range(2):
        assert fxlab("report", notebook("good", "1"), "-o", out).returncode == 0
    assert_nothing_is_lost(before, out)
    assert len([*out.glob("index*.html")]) == 2


def test_naming_a_notebook_keeps_the_other_pages_and_their_results(notebook, tmp_path):
    keeps = (
        "import os, fxlab.results as r; r.Results([{'n': 1}]).save(os.environ['FXLAB_RESULTS'] + '/n.json')"
    )
    assert fxlab("report", notebook("first", keeps), notebook("good", "6 * 7"), cwd=tmp_path).returncode == 0
    assert fxlab("report", notebook("good", "6 * 9"), cwd=tmp_path).returncode == 0
    out = tmp_path / "reports"
    assert ">54<" in (out / "good.html").read_text()
    assert "<title>About first" in (out / "first.html").read_text()  # and not "Parameters"
    assert all(link in (out / "index.html").read_text() for link in ("first.html", "good.html", "n.json"))
    assert load(out / "results" / "n.json")[0].n == 1


@pytest.mark.parametrize("host", ["fxlab", "lab", "guard", "tbody", "gpu-17"])
def test_scrubbing_hides_a_host_and_spares_our_words_and_markup(monkeypatch, host):
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    ours = "import fxlab.guard; lab.check()"
    data = {"text/html": f'<table><tbody class="tbody">{ours} me@{host} /srv/me/a.py</tbody></table>'}
    made = new_notebook(cells=[new_code_cell(ours, outputs=[new_output("display_data", data)])])
    share_notebook(made)
    assert made.cells[0].source == ours
    shared = made.cells[0].outputs[0].data["text/html"]
    assert shared == f'<table><tbody class="tbody">{ours} me@HOST …/a.py</tbody></table>'


def test_an_interrupt_keeps_what_had_finished(tmp_path):
    code = """if True:
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("from fxlab.notebook.lab import Lab; lab = Lab('quick', 'cpu', '', '')")
        shell.run_cell("lab.matrix('nested-trace', ['none', 'guard']); raise KeyboardInterrupt")
        assert [result.remedy for result in shell.user_ns["lab"].finished] == ["none", "guard"]
        shell.run_cell("raise KeyboardInterrupt")
        assert shell.user_ns["lab"].finished == []
    """
    done = run_python(sys.executable, "-c", code, env={"IPYTHONDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr


def test_the_log_notebook_says_where_it_looked(tmp_path):
    notebook = ROOT / "notebooks" / "08_read_a_crash_log.ipynb"
    done = run_python(
        sys.executable, "-m", "papermill", notebook, "o.ipynb", "-p", "log", "a.log", cwd=tmp_path
    )
    assert f"looked for {tmp_path / 'a.log'}" in done.stderr
    validate({"profile": "quick", "device": "cpu", "torch_version": "", "log": tmp_path})


def test_only_untimed_notebooks_share_the_machine(notebook):
    paths = [*shipped_notebooks(), notebook("01_mine")]
    assert {path.stem for path in set(paths) - set(untimed(paths, "quick", "cpu"))} == {
        "07_throughput",
        "11_match_processes",
        "13_background_compile",
        "01_mine",
    }
    assert untimed(paths, "full", "cpu") == untimed(paths, "quick", "cuda") == []


def in_lanes(paths, folder):
    code = """if True:
        import json, sys
        from pathlib import Path
        from fxlab.report.schedule import run_all
        folder, *paths = map(Path, sys.argv[1:])
        print(json.dumps([[page.name, page.error] for page in run_all(paths, paths[::-1], {}, folder)]))
    """
    folder.mkdir()
    return subprocess.Popen([sys.executable, "-c", code, folder, *paths], stdout=subprocess.PIPE)


def test_paired_notebooks_overlap_keep_their_order_and_fail_alone(notebook, tmp_path):
    def meets(mine, theirs):
        return notebook(
            mine,
            "import os; from fxlab.processes.jobs import wait_until",
            f"open({str(tmp_path / mine)!r}, 'w').close()",
            f"assert wait_until(lambda: os.path.exists({str(tmp_path / theirs)!r}), 120)",
        )

    paths = [notebook("kills", "import os; os.kill(os.getppid(), 9)"), meets("a", "b"), meets("b", "a")]
    pages = json.loads(in_lanes(paths, tmp_path / "out").communicate(timeout=300)[0])
    killed = "the process that ran it was stopped, with status -9"
    assert pages == [["kills", killed], ["a", None], ["b", None]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_paired_notebooks_leaves_no_process(notebook, tmp_path, number):
    names = ("a", "b", "never")
    paths = [
        notebook(n, f"open({str(tmp_path / n)!r}, 'w').close(); import time; time.sleep(600)") for n in names
    ]
    process = in_lanes(paths[::-1], tmp_path / "out")
    assert wait_until(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists(), 120)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 4
    process.send_signal(number)
    process.wait(120)
    _, alive = psutil.wait_procs(family, 30)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert not (tmp_path / "never").exists()


def test_a_full_disk_stops_the_report_and_leaves_the_old_one(notebook, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert fxlab("report", notebook("good", "1"), cwd=tmp_path).returncode == 0
    before = contents(tmp_path / "reports")
    for code in ("print('x' * 100_000)", "2"):  # too large for the notebook's file, and then for the index
        done = fxlab("report", notebook("good", code), cwd=tmp_path, preexec_fn=limit_files)
        assert (done.returncode, contents(tmp_path / "reports")) == (2, before)
        assert "cannot write to reports: File too large" in done.stderr


def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_report(notebook, tmp_path):
    done = fxlab("report", notebook("good", "open('reports/good.html', 'w').write('mine')"), cwd=tmp_path)
    assert (done.returncode, (tmp_path / "reports" / "good.html").read_text()) == (2, "mine")
    assert len([*tmp_path.glob("reports/new-report-*/*.html")]) == 2


def test_a_users_file_is_never_overwritten(notebook, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    done = fxlab("report", notebook("good", "1"), "-o", tmp_path)
    assert (done.returncode, (tmp_path / "index.html").read_text()) == (2, "mine")
    assert "not written by fxlab" in done.stderr


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("profile", "fast", "unknown profile 'fast'"),
        ("torch_version", "2.20", "torch_version must be text"),
    ],
)
def test_plain_papermill_names_a_bad_parameter(tmp_path, name, value, message):
    command = [
        sys.executable,
        "-m",
        "papermill",
        ROOT / "notebooks" / "01_read_the_source.ipynb",
        "out.ipynb",
    ]
    done = subprocess.run(
        [*command, "-p", name, value], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1
    assert message in done.stderr


def test_notebook_10_runs_a_script_in_its_own_folder_and_writes_its_page(script, tmp_path):
    job = script("print(open('beside.txt').read())")
    (tmp_path / "beside.txt").write_text("found beside the script")
    (tmp_path / "elsewhere").mkdir()
    parameters = ["-p", "script", job, "-p", "output", tmp_path / "page", "-p", "include_private", "True"]
    command = ["-m", "papermill", ROOT / "notebooks" / "10_check_your_script.ipynb", "out.ipynb", *parameters]
    done = run_python(sys.executable, *command, cwd=tmp_path / "elsewhere")
    assert done.returncode == 0, done.stderr[-3000:]
    assert "found beside the script" in (tmp_path / "page" / "check.html").read_text()


def test_a_report_of_some_notebooks_says_what_it_left_out_and_has_no_dead_next(tmp_path):
    assert fxlab("report", "--device", "cpu", "01", cwd=tmp_path).returncode == 0
    index, page = (
        (tmp_path / "reports" / f"{name}.html").read_text() for name in ("index", "01_read_the_source")
    )
    assert "leaves out these notebooks: 00_findings, 02_reproduce_the_race" in index and "<p>Next" not in page


def test_a_dead_kernel_keeps_its_cells_in_an_odd_folder_under_a_long_tmpdir(notebook, tmp_path):
    (long := tmp_path / ("t" * 120)).mkdir()
    dies, out = notebook("di{e}s", "6 * 7", "import os; os._exit(1)"), tmp_path / "run{1}"
    assert fxlab("report", dies, "-o", out, env={"TMPDIR": str(long)}).returncode == 1
    assert all(part in (out / "di{e}s.html").read_text() for part in (">42<", "DeadKernelError"))


def test_a_cell_that_times_out_keeps_the_cells_before_it(notebook, tmp_path, monkeypatch):
    monkeypatch.setattr(execute, "CELL_SECONDS", 3)
    (tmp_path / "out").mkdir()
    slow = notebook("slow", "6 * 7", "import signal; signal.pause()")
    page = execute.execute(slow, {}, tmp_path / "out", progress_bar=False)
    assert "Timeout" in page.error and page.notebook.cells[1].outputs[0].data["text/plain"] == "42"


def test_a_report_fails_on_a_change_and_a_single_file_leaves_the_pages_their_index(notebook, tmp_path):
    def keeps(outcome):
        results = (
            f"Results([{{'hazard': '<mine>', 'outcome': {outcome!r}}}], environment={{'torch': '2.11.0'}})"
        )
        save = f"{results}.save(os.environ['FXLAB_RESULTS'] + '/race.json')"
        return notebook("good", "import os; from fxlab.results import Results", save)

    out, baseline = tmp_path / "reports", ["--baseline", "reports/results"]
    assert fxlab("report", keeps("ok"), *baseline, cwd=tmp_path).returncode == 2
    assert fxlab("report", keeps("ok"), cwd=tmp_path).returncode == 0
    done = fxlab("report", keeps("crash"), *baseline, cwd=tmp_path)
    assert (done.returncode, load(out / "results" / "race.json")[0].outcome) == (1, "crash")
    assert "race: hazard=<mine>: ok -> crash" in done.stderr
    assert "<td>hazard=&lt;mine&gt;</td><td>ok</td><td>crash</td>" in (out / "index.html").read_text()
    assert fxlab("report", keeps("crash"), *baseline, "--single-file", cwd=tmp_path).returncode == 0
    assert any('href="good.html"' in index.read_text() for index in out.glob("index*.html"))


def test_with_a_baseline_a_notebook_fails_only_once_all_is_written(tmp_path):
    def run(outcome, baseline):
        lab = Lab("quick", "cpu", "", "", tmp_path / "new" / "results", baseline, "mine")
        race = lab.keep(
            "race", [{"hazard": "compile-vs-call", "remedy": "none", "outcome": outcome, "detail": ""}]
        )
        lab.expect(race)
        lab.keep("after", [{"seen": outcome}])
        lab.finish()

    run("crash", "")
    run("crash", tmp_path / "new" / "results")
    with pytest.raises(AssertionError, match=r"(?s)remedy=none: crash -> ok.*Unexpected"):
        run("ok", tmp_path / "new" / "results")
    assert load(tmp_path / "new/results/torch-2.11.0/mine/after.json")[0].seen == "ok"


@pytest.mark.fast
@pytest.mark.parametrize("path", shipped_notebooks(), ids=lambda path: path.stem)
def test_every_notebook_is_ready_for_a_batch(path):
    parameters, set_up, *_, last = (c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code")
    assert 'results_folder = ""' in parameters and 'baseline = ""' in parameters
    assert f'results_folder, baseline, "{path.stem}"' in set_up and "lab.finish()" in last
