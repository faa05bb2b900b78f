"""`make notebooks`: run the shipped notebooks, and store their outputs in them."""

from __future__ import annotations

import base64
import hashlib
import html
import io
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from PIL import Image

from .jupyter import find_notebooks
from .schedule import run_all, untimed

PARAMETERS = {"profile": "quick", "device": "cpu"}
_PLOT = re.compile(r'<img src="data:image/png;base64,([^"]+)" alt="([^"]*)" width="(\d+)"[^<>]*>')
# `nbconvert --sanitize-html` prints these tags as text, so stored outputs use ones that it keeps.
_PLAIN_TAGS = {
    r"<h[123]>(.*?)</h[123]>": r"<p><b>\1</b></p>",
    r'<picture>.*? alt="([^"]*)".*?</picture>': r"<i>A plot, which shows when you run this cell. \1</i>",
    r"<p>": '<div style="margin:.5em 0">',
    r"<p ": "<div ",
    r"</p>": "</div>",
    r"<br>": "<div></div>",
    r"<th( [^>]*)?>": r"<td\1><b>",
    r"</th>": "</b></td>",
    r"</?t(?:head|body)>": "",
}


def stamp(notebook: Any) -> str:
    """Stored beside the outputs, so that a change to either them or the code shows."""
    cells = [(cell.source, cell.outputs) for cell in notebook.cells if cell.cell_type == "code"]
    return hashlib.sha256(json.dumps(cells, sort_keys=True).encode()).hexdigest()


def _for_a_code_host(output: Any) -> None:
    """Rewrite a cell's output so that it survives a code host's HTML sanitizer.

    Hosts strip images that are inside HTML, so a plot becomes a plain PNG, which a palette makes a third of
    the size. Other HTML gets tags that the sanitizer keeps.
    """
    markup = output.get("data", {}).get("text/html", "")
    if plot := _PLOT.fullmatch(markup):
        image, small = Image.open(io.BytesIO(base64.b64decode(plot[1]))), io.BytesIO()
        image.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
        output.data = {
            "image/png": base64.b64encode(small.getvalue()).decode(),
            "text/plain": html.unescape(plot[2]),
        }
        output.metadata = {"image/png": {"width": int(plot[3])}}
    elif markup:
        for tag, plain in _PLAIN_TAGS.items():
            markup = re.sub(tag, plain, markup)
        output.data["text/html"] = markup


def refresh(names: list[str]) -> int:
    paths = find_notebooks(names)
    with tempfile.TemporaryDirectory() as folder:
        pages = run_all(paths, untimed(paths, **PARAMETERS), PARAMETERS, Path(folder))
    for path, page in zip(paths, pages, strict=True):
        if page.error:
            continue
        notebook, ran = nbformat.read(path, 4), {cell.id: cell for cell in page.notebook.cells}
        for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
            cell.execution_count, cell.outputs = count, ran[cell.id].outputs
            for output in cell.outputs:
                _for_a_code_host(output)
                if "execution_count" in output:
                    output.execution_count = count
        notebook.metadata.fxlab = {"stamp": stamp(notebook)}
        nbformat.write(notebook, path)
    return int(any(page.error for page in pages))


if __name__ == "__main__":
    sys.exit(refresh(sys.argv[1:]))
