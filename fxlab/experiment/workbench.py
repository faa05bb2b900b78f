"""Every kind of experiment, bound to one interpreter, device and profile."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from ..errors import FxlabError, require_choice
from ..processes.runner import runner_for
from ..results import Result, Results
from . import races, scripts, throughput
from .dflash.devices import resolve
from .studies import STUDIES

STUDY_SECONDS = 900
CALL = "from fxlab.processes.pickling import call_and_reply; call_and_reply({!r})"


class Workbench:
    def __init__(
        self, profile: str, device: str, torch: str | None = None, python: str | None = None
    ) -> None:
        self.profile = profile
        self._runner = runner_for(torch, python)
        self.python, self.environment = self._runner.python, self._runner.environment
        self.torch: str = self.environment["torch"]
        self.device = resolve(device, len(self.environment["gpus"]))
        self.takes_functions = races.takes_functions(self._runner)

    @cached_property
    def torch_folder(self) -> Path:
        found = self._runner.call("results.environment:torch_folder", {}, timeout=60)
        return Path(os.fsdecode(bytes(found.path)))

    def on(self, torch: str) -> Workbench:
        """The same experiments on the release `torch`, on the CPU: on("2.16.0").run("rng-rewind")."""
        return Workbench(self.profile, "cpu", torch)

    def gather(self, results: Iterable[dict[str, Any]], kind: str = "study") -> Results:
        """Make one set of `results`, from this environment, such as gather([lab.run("rng-rewind")])."""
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
        """Force one `hazard` under one `remedy`, with fxlab.run's `options`: run("rng-rewind", "guard")."""
        options.setdefault("device", self.device)
        return self._done(races.run(hazard, remedy, python=self.python, **options))

    def script(self, script: str | Path, remedy: races.RemedyLike = "none", **options: Any) -> Result:
        """Run a `script`, given as a path or as text, under a `remedy`: script(Path("job.py"), "guard")."""
        return self._done(scripts.run_script(script, remedy, python=self.python, **options))

    def check_job(self, script: str | Path, *arguments: str, **options: Any) -> Results:
        """Run `fxlab check` on the file `script`, in that file's own folder: check_job("~/jobs/train.py").

        The script gets the `arguments`. The `options` are the command's, such as own_rng=True or as_is=True.
        """
        from ..tools.check.runs import check

        path = Path(script).expanduser().absolute()
        return self._done(check([path.name, *arguments], python=self.python, folder=path.parent, **options))

    def matrix(self, hazards: Any = None, remedies: Any = None, **options: Any) -> Results:
        """Force each of `hazards` under each of `remedies`, like fxlab.matrix: matrix(remedies="guard")."""
        options.setdefault("device", self.device)
        return self._whole(races.matrix(hazards, remedies, python=self.python, **options))

    def bench(self, remedies: Any = None, repeat: int = 1, **options: Any) -> Results:
        """Measure Ktok/s under each of `remedies`, `repeat` times, with fxlab.bench's `options`.

        Example: bench(["guard", "eager"], slices=2)
        """
        options = {"device": self.device, "profile": self.profile, **options}
        return self._whole(throughput.bench(remedies, python=self.python, repeat=repeat, **options))

    def study(self, name: str, timeout: float = STUDY_SECONDS, **arguments: Any) -> Result:
        """Run the one-off experiment `name` with its `arguments`, such as study("census", activity="trace").

        `name` is one of fxlab.experiment.studies.STUDIES. After `timeout` seconds it counts as hung.
        """
        require_choice("study", name.removesuffix(":perform"), STUDIES)
        study, _, function = name.partition(":")
        found = self._runner.call(
            f"experiment.studies.{study}:{function or 'perform'}", arguments, timeout=timeout
        )
        given = {key: value for key, value in arguments.items() if isinstance(value, (str, int))}
        return self._done(Result({"study": study, **given, **found}))

    def check_attention(self, **sizes: Any) -> Result:
        """Compare flex attention with dense attention at these `sizes`: check_attention(anchors=32)."""
        throughput.require_compiler()
        settings = throughput.make_settings(
            self.environment, {"workload": "attention", "device": self.device, **sizes}
        )
        return self.study("attention_check", settings=settings)

    def sweep(self, remedy: str, every: int = 1) -> Result:
        """Pause a compile in one of `every` functions, and work beside it: sweep("guard", every=8)."""
        throughput.require_compiler()
        return self.study("sweep", remedy=remedy, every=every)

    def guarded(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Return function(*arguments), called in a new process after guard.install(**options).

        It goes there with whatever it refers to, and what it prints is shown. Example: lab.guarded(train, 5)
        """
        if not callable(function):
            raise FxlabError(
                f"guarded() needs a function, not a {type(function).__name__}: write guarded(f, x), "
                "and not guarded(f(x))"
            )
        lab = self
        if not self.takes_functions:
            lab = Workbench(self.profile, "cpu")
            print(f"Another version of Python cannot be sent a function, so this runs on torch {lab.torch}.")
        with tempfile.TemporaryDirectory(prefix="fxlab-call-") as folder:
            sent = races.sendable(partial(function, *arguments), lab._runner)
            Path(folder, "function").write_bytes(cast(bytes, sent))
            result = lab.script(
                CALL.format(folder), "guard", remedy_options=options, timeout=STUDY_SECONDS, show_prints=True
            )
            if result.outcome not in ("ok", "unavailable") or not Path(folder, "result").exists():
                raise FxlabError("\n".join([result.detail, *result.tracebacks.values()]))
            return pickle.loads(Path(folder, "result").read_bytes())
