"""Each "Try it" runs in a fresh kernel, after only its notebook's parameters and set-up."""

import re

import nbformat
import pytest
from conftest import ROOT

from fxlab.report.execute import execute

# What each must show. None of it stands in the code that is run.
SHOWS = {
    "01": "module_call_wrapper",
    "02": "symbolically trace",
    "03": "compile-vs-call uncompiled",
    "04": "2 graphs; 3 threads survive",
    "05": "math.pow",
    "06": "waits on a lock",
    "07": r"lock-every-call: [\d.]+ Ktok/s",
    "08": "thread-bug",
    "09": "none: mask-vs-compile crash",
    "10": "gradients are wrong.*<code>needs-guard</code>",
    "11": "equal to the serial run: True",
    "13": "after length 2: 1 compiled, 1 eager.*after length 4: 2 compiled, 2 eager",
}
TRY_IT = re.compile(r"(?s)\*\*Try it\.\*\*(?:.*?```python\n(.*?)```)?")
TIERS = {"09": pytest.mark.other_torch}


def cells(number):
    (path,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    return nbformat.read(path, 4).cells


@pytest.mark.fast
def test_every_try_it_has_code_that_is_tested():
    numbers = sorted(path.name[:2] for path in (ROOT / "notebooks").glob("*.ipynb"))
    found = [(n, bool(code)) for n in numbers for cell in cells(n) for code in TRY_IT.findall(cell.source)]
    assert found == [(number, True) for number in SHOWS]


@pytest.mark.fast
@pytest.mark.parametrize("number", SHOWS)
def test_a_try_it_names_the_cells_that_it_needs(number):
    assert "needs only the first two code cells" in cells(number)[-2].source


@pytest.mark.parametrize("number", [pytest.param(number, marks=TIERS.get(number, [])) for number in SHOWS])
def test_try_it(number, tmp_path):
    set_up = [cell for cell in cells(number) if cell.cell_type == "code"][:2]
    (code,) = TRY_IT.findall(cells(number)[-2].source)
    notebook = nbformat.v4.new_notebook(cells=[*set_up, nbformat.v4.new_code_cell(code)])
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, tmp_path / "try.ipynb")
    (tmp_path / "out").mkdir()
    page = execute(tmp_path / "try.ipynb", {"device": "cpu"}, tmp_path / "out", progress_bar=False)
    assert page.error is None
    assert re.search(SHOWS[number], str(page.notebook.cells[-1].outputs))
