"""Notebook 08, given a reader's own log."""

import gzip
import random

import nbformat
from conftest import ROOT
from log_forms import sample

from fxlab import load
from fxlab.report.execute import execute


def test_a_log_that_is_cut_off_keeps_its_findings_and_says_so(tmp_path):
    text = sample("concurrent_exports") + random.Random(0).randbytes(9000).hex()
    (log := tmp_path / "cut.log.gz").write_bytes(gzip.compress(text.encode())[:-3000])
    notebook = nbformat.read(ROOT / "notebooks" / "08_read_a_crash_log.ipynb", 4)
    notebook.cells = [cell for cell in notebook.cells if cell.cell_type == "code"][:3]
    nbformat.write(notebook, tmp_path / "log.ipynb")
    (out := tmp_path / "out").mkdir()
    parameters = {"device": "cpu", "log": str(log), "results_folder": str(out)}
    page = execute(tmp_path / "log.ipynb", parameters, out, progress_bar=False)
    shown = str(page.notebook.cells[-1].outputs)
    assert (page.error, "thread-bug" in shown, "ended before" in shown) == (None, True, True)
    assert load(next(out.rglob("your-log.json")))[0].verdict == "thread-bug"
