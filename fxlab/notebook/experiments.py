"""Every kind of experiment, bound to one interpreter, device and profile."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import studies
from ..dflash.devices import resolve
from ..errors import require_choice
from ..experiment import checks, races, scripts, throughput
from ..isolation.runner import runner_for
from ..results import Result, Results

STUDY_SECONDS = 900


class Experiments:
    def __init__(
        self, profile: str, device: str, torch: str | None = None, python: str | None = None
    ) -> None:
        self.profile = profile
        self._runner = runner_for(torch, python)
        self.environment = self._runner.environment
        self.torch: str = self.environment["torch"]
        self.device = resolve(device, len(self.environment["gpus"]))
        self.takes_functions = races.takes_functions(self._runner)

    @cached_property
    def torch_folder(self) -> Path:
        found = self._runner.call("environment:torch_folder", {}, timeout=60)
        return Path(os.fsdecode(bytes(found.path)))

    def on(self, torch: str) -> Experiments:
        """The same experiments on another release, on the CPU."""
        return Experiments(self.profile, "cpu", torch)

    def gather(self, results: Iterable[dict[str, Any]], kind: str = "study") -> Results:
        return Results(results, environment=self.environment, header={"kind": kind})

    def _done(self, results: Any) -> Any:
        """Every finished experiment passes through here."""
        return results

    def _whole(self, results: Results) -> Results:
        """A notebook must not go on to draw conclusions from half an experiment."""
        if self._done(results).header.get("interrupted"):
            raise KeyboardInterrupt
        return results

    def run(self, hazard: str, remedy: races.RemedyLike = "none", **options: Any) -> Result:
        options.setdefault("device", self.device)
        return self._done(races.run(hazard, remedy, python=self._runner.python, **options))

    def script(self, script: str | Path, remedy: races.RemedyLike = "none", **options: Any) -> Result:
        return self._done(scripts.run_script(script, remedy, python=self._runner.python, **options))

    def check_job(self, script: str | Path) -> Results:
        return self._done(checks.check([os.fspath(script)], python=self._runner.python, tell=lambda _: None))

    def matrix(self, hazards: Any = None, remedies: Any = None, **options: Any) -> Results:
        options.setdefault("device", self.device)
        return self._whole(races.matrix(hazards, remedies, python=self._runner.python, **options))

    def bench(
        self, arms: Iterable[str | dict[str, Any]], repeat: int = 1, timeout: float = 900, **settings: Any
    ) -> Results:
        """An arm is a remedy, or a dict with `remedy`, a label `arm`, and settings of its own."""
        spelt_out = [{"remedy": arm} if isinstance(arm, str) else arm for arm in arms]
        common = {"device": self.device, **settings}
        return self._whole(
            throughput.compare(
                spelt_out, common, self.profile, python=self._runner.python, repeat=repeat, timeout=timeout
            )
        )

    def study(self, name: str, fresh: bool = False, **arguments: Any) -> Result:
        """`name` is a module of fxlab.studies, or `module:function`."""
        require_choice("study", name.removesuffix(":perform"), _studies())
        entry = f"studies.{name}" if ":" in name else f"studies.{name}:perform"
        found = self._runner.call(entry, arguments, timeout=STUDY_SECONDS, fresh=fresh)
        given = {
            key: value
            for key, value in arguments.items()
            if isinstance(value, (str, int)) and key != "cache_folder"
        }
        return self._done(Result({"study": name.partition(":")[0], **given, **found}))

    def check_attention(self, rounds: int = 0, **sizes: Any) -> Result:
        throughput.require_compiler()
        settings = throughput.make_settings(
            self._runner, {"workload": "attention", "device": self.device, **sizes}
        )
        folder = throughput.kernel_cache(self._runner, settings)
        found = self.study("attention_check", settings=settings, cache_folder=folder, rounds=rounds)
        return Result(
            {
                **found,
                "context": max(settings.lengths),
                "sizes": dataclasses.asdict(settings) | {"lengths": list(settings.lengths)},
            }
        )

    def sweep(self, remedy: str, every: int = 1) -> Result:
        throughput.require_compiler()
        folder = throughput.kernel_cache(self._runner, throughput.make_settings(self._runner, {}))
        return self.study("sweep", remedy=remedy, cache_folder=folder, every=every)


def _studies() -> list[str]:
    """Read from their files, because importing one would load torch. A study returns a dict."""
    return [
        f"{path.stem}:{function}".removesuffix(":perform")
        for path in sorted(Path(studies.__file__).parent.glob("*.py"))
        for function in re.findall(r"(?m)^def ([a-z]\w*)\([^)]*\) -> dict\[str, Any\]", path.read_text())
    ]
