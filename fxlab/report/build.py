"""`fxlab report`."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from ..dflash.devices import resolve
from ..errors import FxlabError
from ..experiment.throughput import require_compiler
from ..isolation.runner import runner_for
from ..notebook.lab import RESULTS_VARIABLE
from ..privacy import scrub
from ..results import Results, load
from .jupyter import find_notebooks, use_own_kernel
from .pages import render
from .publish import publish, refuse_to_overwrite
from .schedule import run_all, untimed


def build(names: list[str], folder: Path, parameters: dict[str, str], single_file: bool, command: str) -> int:
    """Returns the exit status: 1 if a notebook failed. The old report stays until the new one is complete."""
    notebooks = find_notebooks(names)
    pages = [] if single_file else [f"{path.stem}.html" for path in notebooks]
    refuse_to_overwrite(folder, ["index.html", *pages])
    require_compiler()
    runner = runner_for(parameters["torch_version"] or None, parameters["python"] or None)
    environment = runner.environment
    runner.close()
    device = resolve(parameters["device"], len(environment["gpus"]))
    use_own_kernel()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".building-", dir=folder)).absolute()
    except OSError as error:
        raise FxlabError(f"cannot write to {folder}: {error.strerror}") from error
    keep_staging = False
    try:
        results = staging / "results"
        results.mkdir()
        os.environ[RESULTS_VARIABLE] = str(results)
        executed = run_all(notebooks, untimed(notebooks, parameters["profile"], device), parameters, staging)
        _share(results, command)
        about = {"environment": environment, "command": command, "day": datetime.now(UTC).date().isoformat()}
        for name, text in render(executed, results, about, single_file).items():
            (staging / name).write_text(text, encoding="utf-8")
        if single_file:
            shutil.rmtree(results)
        try:
            publish(staging, folder)
        except FxlabError as error:
            keep_staging = True
            raise FxlabError(f"{error}. The new report is in {staging}") from error
    finally:
        if not keep_staging:
            shutil.rmtree(staging, ignore_errors=True)
    failed = [page.name for page in executed if page.error]
    print(
        f"fxlab: open {folder / 'index.html'}" + f"; failed: {', '.join(failed)}" * bool(failed),
        file=sys.stderr,
    )
    return 1 if failed else 0


def _share(folder: Path, command: str) -> None:
    """Rewrite what the notebooks kept without private paths, as JSON and as CSV."""
    for path in folder.glob("*.json"):
        kept = load(path)
        header = kept.header if kept.header.get("recorded") else {**kept.header, "command": command}
        shared = Results(scrub(list(kept)), environment=kept.environment, header=scrub(header))
        shared.save(path)
        path.with_suffix(".csv").write_text(shared.to_csv(), encoding="utf-8", newline="")
