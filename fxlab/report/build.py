"""`fxlab report`."""

from __future__ import annotations

import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from ..errors import file_errors
from ..experiment.dflash.devices import resolve
from ..experiment.throughput import require_compiler
from ..processes.runner import runner_for
from ..results import RESULTS_VARIABLE, load
from ..results.baseline import Baseline
from ..results.showing import say
from .jupyter import find_notebooks
from .pages import render
from .publish import earlier_report, publish, refuse_to_overwrite
from .schedule import run_all, untimed
from .sharing import share_results


def build(
    notebooks: list[str],
    output: Path,
    single_file: bool,
    baseline: Path | None,
    profile: str,
    device: str,
    torch: str | None,
    python: str | None,
) -> int:
    """Returns the exit status: 1 if a notebook failed, or if a result differs from the `baseline`.

    The arguments are the command's options. The old report stays until the new one is complete.
    """
    earlier = Baseline(baseline) if baseline else None
    paths = find_notebooks(notebooks)
    refuse_to_overwrite(output, ["index.html", *(f"{path.stem}.html" for path in paths if not single_file)])
    require_compiler()
    runner = runner_for(torch or None, python or None)
    environment = runner.environment
    runner.close()
    parameters = {"profile": profile, "device": device, "torch_version": torch or "", "python": python or ""}
    device = resolve(device, len(environment["gpus"]))
    # A report is sent to others, so it names the choices made, and none of the paths that were typed.
    names = "".join(f" {path.stem}" for path in paths if notebooks)
    command = f"fxlab report{names} --profile {profile} --device {device}" + " --single-file" * single_file
    with file_errors(f"cannot write to {output}"), tempfile.TemporaryDirectory(prefix="fxlab-") as scratch:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()  # before the notebooks have run for nothing
        os.environ[RESULTS_VARIABLE], results = scratch, Path(scratch)
        executed = run_all(paths, untimed(paths, profile, device), parameters, results)
        made = {path.stem: load(path) for path in results.glob("*.json")}
        ran = [page.name for page in executed]
        comparison = earlier.compare(made, ran, environment["torch"]) if earlier else None
        # Naming notebooks renews only their pages. A single file is for sending, and holds just those.
        kept = earlier_report(output, results) if notebooks and not single_file else []
        share_results(results, command)
        shown = list({page.name: page for page in kept + executed}.values())
        about = {
            "environment": environment,
            "command": command,
            "comparison": comparison,
            "day": datetime.now(UTC).date(),
            "older": [page.name for page in shown if page not in executed],
        }
        stored = {path.name: path.read_text("utf-8") for path in results.glob("*.json")}
        publish(render(shown, results, about, single_file), output, shown, stored, single_file)
    if comparison:
        say(str(comparison))
    failed = [page.name for page in executed if page.error]
    say(f"open {output / 'index.html'}" + f"; failed: {', '.join(failed)}" * bool(failed))
    return 1 if failed or (comparison and not comparison.passed) else 0
