"""`fxlab report`."""

from __future__ import annotations

import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

from ..errors import file_errors
from ..experiment.dflash.devices import resolve
from ..experiment.throughput import require_compiler
from ..processes.runner import runner_for
from ..results import RESULTS_VARIABLE, load
from ..results.baseline import Baseline
from ..results.showing import say
from .jupyter import find_notebooks, use_own_kernel
from .pages import render
from .publish import earlier_report, publish, refuse_to_overwrite, staging_in
from .schedule import run_all, untimed
from .sharing import share_results


def build(
    names: list[str], folder: Path, parameters: dict[str, str], single_file: bool, baseline: Path | None
) -> int:
    """Returns the exit status: 1 if a notebook failed, or if a result differs from the `baseline`.

    The old report stays until the new one is complete.
    """
    earlier = Baseline(baseline) if baseline else None
    notebooks = find_notebooks(names)
    pages = [] if single_file else [f"{path.stem}.html" for path in notebooks]
    refuse_to_overwrite(folder, ["index.html", *pages])
    require_compiler()
    runner = runner_for(parameters["torch_version"] or None, parameters["python"] or None)
    environment = runner.environment
    runner.close()
    device = resolve(parameters["device"], len(environment["gpus"]))
    use_own_kernel()
    # A report is sent to others, so it names the choices made, and none of the paths that were typed.
    words = [
        "fxlab report",
        *(path.stem for path in notebooks if names),
        f"--profile {parameters['profile']}",
    ]
    command = " ".join([*words, f"--device {device}", *["--single-file"] * single_file])
    with file_errors(f"cannot write to {folder}"), staging_in(folder) as staging:
        results = staging / "results"
        results.mkdir()
        os.environ[RESULTS_VARIABLE] = str(results)
        executed = run_all(notebooks, untimed(notebooks, parameters["profile"], device), parameters, staging)
        made = {path.stem: load(path) for path in results.glob("*.json")}
        ran = [page.name for page in executed]
        comparison = earlier.compare(made, ran, environment["torch"]) if earlier else None
        # Naming notebooks renews only their pages. A single file is for sending, and holds just those.
        kept = earlier_report(folder, results) if names and not single_file else []
        share_results(results, command)
        shown = list({page.name: page for page in kept + executed}.values())
        about = {
            "environment": environment,
            "command": command,
            "comparison": comparison,
            "day": datetime.now(UTC).date().isoformat(),
            "older": [page.name for page in shown if page not in executed],
        }
        for name, text in render(shown, results, about, single_file).items():
            (staging / name).write_text(text, encoding="utf-8")
        stored = {path.name: path.read_text("utf-8") for path in results.glob("*.json")}
        if single_file:
            shutil.rmtree(results)
        publish(staging, folder, shown, stored, single_file)
    if comparison:
        say(str(comparison))
    failed = [page.name for page in executed if page.error]
    say(f"open {folder / 'index.html'}" + f"; failed: {', '.join(failed)}" * bool(failed))
    return 1 if failed or (comparison and not comparison.passed) else 0
