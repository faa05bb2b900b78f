"""`fxlab report`."""

from __future__ import annotations

import os
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from ..errors import FxlabError, file_errors
from ..experiment.dflash.devices import resolve
from ..experiment.throughput import require_compiler
from ..processes.runner import runner_for
from ..results import RESULTS_VARIABLE
from ..results.privacy import scrub
from ..results.showing import say
from .jupyter import find_notebooks, use_own_kernel
from .pages import render
from .publish import earlier_report, pageless, publish, refuse_to_overwrite
from .schedule import run_all, untimed
from .sharing import share_results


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
    with file_errors(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".building-", dir=folder)).absolute()
    keep_staging = False
    try:
        results = staging / "results"
        results.mkdir()
        os.environ[RESULTS_VARIABLE] = str(results)
        executed = run_all(notebooks, untimed(notebooks, parameters["profile"], device), parameters, staging)
        kept = earlier_report(folder, results) if names else []  # naming notebooks renews only those
        legacy = [name for name in pageless(folder) if names and name not in pages]
        share_results(results, command)
        shown = list({page.name: page for page in kept + executed}.values())
        day = datetime.now(UTC).date().isoformat()
        about = {"environment": environment, "command": scrub(command, every_path=True), "day": day}
        about.update(older=[page.name for page in shown if page not in executed], legacy=legacy)
        for name, text in render(shown, results, about, single_file).items():
            (staging / name).write_text(text, encoding="utf-8")
        contents = {
            "pages": [vars(page) for page in shown],
            "results": {path.name: path.read_text("utf-8") for path in results.glob("*.json")},
        }
        if single_file:
            shutil.rmtree(results)
        try:
            publish(staging, folder, contents, tidy=not legacy)
        except FxlabError as error:
            keep_staging = True
            raise FxlabError(f"{error}. The new report is in {staging}") from error
    finally:
        if not keep_staging:
            shutil.rmtree(staging, ignore_errors=True)
    failed = [page.name for page in executed if page.error]
    say(f"open {folder / 'index.html'}" + f"; failed: {', '.join(failed)}" * bool(failed))
    return 1 if failed else 0
