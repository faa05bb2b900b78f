"""People run cells again. In a living kernel, each cell must then show what it showed the first time."""

import copy
import re

import nbformat
import pytest

from fxlab.report.execute import execute
from fxlab.report.jupyter import shipped_notebooks

IMPORTS_TORCH = re.compile(r"(?m)^ *(import|from) torch\b")
# These time something or force nothing, so their figures may differ. They must still run.
VARIES = re.compile(r"by_luck|perf_counter|lab\.bench|speed_ratio|ktok_s")


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def runs_torch(path):
    return any(
        IMPORTS_TORCH.search(cell.source) and not cell.source.startswith("%%") for cell in code_cells(path)
    )


def findings(cell):
    """A cell's words and whole numbers. Warnings, which Python gives only once, are left out."""
    texts = []
    for output in cell.outputs:
        if output.get("name") == "stdout":
            texts.append(output.text)
        elif data := output.get("data"):
            texts.append(re.sub("<[^<>]*>", " ", data.get("text/html", "")) or data.get("text/plain", ""))
    return re.sub(r"-?\d+\.\d+(e-\d+)?|0x\w+|/[\w/.-]+", "#", "".join(texts))


@pytest.mark.rerun
@pytest.mark.parametrize("path", [*filter(runs_torch, shipped_notebooks())], ids=lambda path: path.stem)
def test_the_whole_twice_and_each_cell_twice_in_a_row(path, tmp_path):
    cells = code_cells(path)
    parameters = {"device": "cpu", **({"size": "small"} if "size = " in cells[0].source else {})}
    cells[0].source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    numbers = range(len(cells))
    order = [*numbers, *(number for number in numbers for _ in range(2))]
    notebook = nbformat.read(path, 4)
    notebook.cells = [copy.deepcopy(cells[number]) for number in order]
    for place, cell in enumerate(notebook.cells):
        cell.id = f"run-{place}"
    nbformat.write(notebook, tmp_path / path.name)
    (tmp_path / "out").mkdir()
    page = execute(tmp_path / path.name, {}, tmp_path / "out", progress_bar=False)
    assert page.error is None
    ran = page.notebook.cells
    for number, cell in zip(order, ran, strict=True):
        if not VARIES.search(cell.source):
            assert findings(cell) == findings(ran[number]), cell.source
