"""The `fxlab` command. Each subcommand imports only what it needs, and takes its options by name."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import re
import shlex
import signal
import sys
from argparse import SUPPRESS
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import __version__
from .errors import FxlabError
from .results.privacy import without_escape_codes
from .results.showing import say

if TYPE_CHECKING:
    from .results import Results

UNFINISHED, INTERRUPTED = 3, 130


def _parser(typed: str) -> argparse.ArgumentParser:
    """`typed` is the whole command line, which results carry in their header."""
    parser = argparse.ArgumentParser(
        prog="fxlab", description="Why torch.compile breaks under threads, and a fix."
    )
    parser.add_argument("--version", action="version", version=f"fxlab {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    def interpreter(sub: argparse.ArgumentParser, **several: Any) -> None:
        choice = sub.add_mutually_exclusive_group()
        choice.add_argument(
            "--torch", metavar="V", help="build and use an environment with this torch", **several
        )
        choice.add_argument(
            "--python", metavar="PATH", help="use this interpreter, which needs only torch", **several
        )

    def device(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--device",
            choices=("auto", "cpu", "cuda"),
            default="auto",
            help="auto takes a GPU if there is one",
        )

    def json(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        sub.set_defaults(typed=typed)

    def effort(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--profile", choices=("quick", "full"), default="quick", help="full takes over an hour"
        )
        device(sub)

    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    report = command("report", "run the notebooks and write an HTML report")
    report.add_argument(
        "notebooks", nargs="*", metavar="NOTEBOOK", help="a name, its number, or a file; default: all"
    )
    report.add_argument("-o", "--output", type=Path, default=Path("reports"), metavar="DIR")
    report.add_argument("--single-file", action="store_true", help="put everything in DIR/index.html")
    report.add_argument(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="an earlier run's results folder; exit 1 if an outcome has changed",
    )
    effort(report)
    interpreter(report)

    lab = command("lab", "open the notebooks in JupyterLab; other options go to JupyterLab")
    lab.add_argument(
        "folder", nargs="?", type=Path, metavar="DIR", help="copy them here first, never overwriting"
    )

    for option in ("--ip", "--port"):  # or their values would be taken for DIR
        lab.add_argument(option, help="passed to JupyterLab")

    matrix = command("matrix", "force each known race (a hazard) under each proposed fix (a remedy)")
    matrix.add_argument("--hazard", dest="hazards", metavar="ID", help="default: all", **several)
    remedy = "an id, or a FILE.py of your own that has an install()"
    matrix.add_argument("--remedy", dest="remedies", metavar="ID", help=f"{remedy}; default: all", **several)
    matrix.add_argument("--repeat", type=int, default=1, metavar="N")
    json(matrix)
    device(matrix)
    interpreter(matrix, **several)

    bench = command("bench", "measure speed, in thousands of tokens a second, under each proposed fix")
    bench.add_argument("--remedy", metavar="ID", help=remedy, **several)
    bench.add_argument("--workload", choices=("train", "attention"), help="default: train")
    bench.add_argument(
        "--forced", action="store_true", help="force the race between the threads, and time nothing"
    )
    bench.add_argument(
        "--dynamic",
        choices=("auto", "false", "true"),
        default="auto",
        help="torch.compile's argument; auto, the default, is torch's own",
    )
    bench.add_argument("--release-gil", action="store_true", help="also run the guard with release_gil")
    json(bench)
    effort(bench)
    interpreter(bench)

    record = command("record", "record slow experiments for the notebooks; needs only torch")
    record.add_argument("names", nargs="*", metavar="NAME", help="default: those that a GPU can add")
    record.add_argument("--minutes", type=float, metavar="N", help="stop by then; run it again to go on")
    record.add_argument("-o", "--output", type=Path, default=Path("fxlab-recordings"), metavar="DIR")
    device(record)

    guard = command("guard", "install the guard in this process, and say what it does to this torch")
    guard.add_argument("--diff", action="store_true", help="print every change, patch by patch")

    triage = command("triage", "say whether the failures in a log are thread bugs")
    triage.add_argument("logs", nargs="+", metavar="LOG", help="- is standard input")
    form = triage.add_mutually_exclusive_group()
    form.add_argument("--json", dest="form", action="store_const", const="json", default="text")
    form.add_argument("--csv", dest="form", action="store_const", const="csv")

    run = command("exec", "run a script or any command, unedited, with the guard in each of its Pythons")
    run.usage = "fxlab exec [OPTIONS] (SCRIPT | -m MODULE | [--] COMMAND) [ARG ...]"
    run.add_argument("--watch", action="store_true", help="when a thread fails, say which thread caused it")
    run.add_argument(
        "--record", type=Path, metavar="FILE", help="implies --watch; default: fxlab-watch-PID.json"
    )
    run.add_argument("--no-guard", action="store_true", help="with --watch: run on unpatched torch")

    check = command("check", "run a job without the guard and with it, and say if threads put it at risk")
    check.usage = "fxlab check [OPTIONS] (SCRIPT | -m MODULE | [--] COMMAND) [ARG ...]"
    check.add_argument("--as-is", action="store_true", help="one run, with only the job's own guard; for CI")
    check.add_argument("--guarded-only", action="store_true", help="make only the run with fxlab's guard")
    check.add_argument("--python", metavar="PATH", help="the job's interpreter, which needs only torch")
    check.add_argument("--seconds", type=float, metavar="N", help="end each run after this long")
    json(check)
    check.add_argument("-o", "--output", type=Path, metavar="DIR", help="write DIR/check.html and check.json")
    check.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="RULE",
        help="list, but do not fail on, the finding KIND:FILE[:LINE], or the verdict no-overlap",
    )
    check.add_argument(
        "--include-private",
        action="store_true",
        help="with -o: also write the job's names, arguments, output, errors, source lines and paths",
    )

    # These are install()'s arguments. One that is not given is left out, so that install() has its default.
    switch: dict[str, Any] = {"action": "store_true", "default": SUPPRESS}
    patches: dict[str, Any] = {"type": _patches, "metavar": "A,B", "action": "extend", "default": SUPPRESS}
    for sub in (guard, run, check):
        sub.add_argument("--own-rng", help="give each thread its own random generator", **switch)
        sub.add_argument("--only", help="apply only these patches", **patches)
        sub.add_argument("--skip", help="leave out these patches", **patches)
    for sub in (guard, run):
        sub.add_argument("--strict", help="fail if a patch does not fit this torch", **switch)
        sub.add_argument("--release-gil", help="let threads run during CPU kernels", **switch)
    for sub in (run, check):
        sub.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
        sub.add_argument("program", nargs=argparse.REMAINDER, help="the job, then its arguments")
    return parser


def _patches(names: str) -> list[str]:
    from .guard import status

    patches = [name.strip() for name in names.split(",")]
    for name in patches:
        if name not in status():
            raise argparse.ArgumentTypeError(f"unknown patch {name!r}; choose from: {', '.join(status())}")
    return patches


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser(shlex.join(["fxlab", *argv]))
    parsed, unknown = parser.parse_known_args(argv)
    options = vars(parsed)
    command = options.pop("command")
    if command == "lab":
        options["for_jupyter"] = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {shlex.join(unknown)}")
    try:
        if command == "exec":
            return _exec(**options)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as for Ctrl-C
        status = globals()[f"_{command}"](**options)  # `fxlab check` is _check(), and so on
        sys.stdout.flush()  # so that a full disk is heard of here
        return status
    except FxlabError as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        if command == "exec":
            raise
        say("interrupted")
        return INTERRUPTED
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try to flush it again as it exits
        if isinstance(error, BrokenPipeError):  # as in `fxlab triage log | head`
            return 1
        say(str(error))
        return 2
    except ModuleNotFoundError as error:
        say(f"`{command}` needs {error.name}; install fxlab with its dependencies")
        return 2


def _program(command: str, words: list[str]) -> list[str]:
    if words := words[words[:1] == ["--"] :]:
        return words
    raise FxlabError(f"{command} needs a script, a command, or -m and a module")


def _check(
    program: list[str], output: Path | None, include_private: bool, json: bool, typed: str, **given: Any
) -> int:
    from .tools.check import text, verdicts
    from .tools.check.runs import check
    from .tools.check.sending import ThreadNumbers, for_sending

    if output:  # before the job has run twice for nothing
        from .tools.check import page

        page.require_room(output)
    patches = [f"--{flag}={name}" for flag in ("only", "skip") for name in given.pop(flag, ())]
    results = check(
        _program("check", program),
        patches=patches,
        tell=lambda line: say(without_escape_codes(line), "fxlab check: "),
        **given,
    )
    results.header["command"] = typed
    try:
        print(results.to_json().rstrip() if json else text.for_terminal(results[0]), flush=True)
    finally:  # a closed pipe, as after `| head`, must not cost the page
        if output:
            say(f"open {page.write(results, output, include_private)}")
            for_sending(results, numbers := ThreadNumbers())
            for name, number in () if include_private else numbers.items():
                say(without_escape_codes(f"on the page, {number} is {name}"))
    return verdicts.exit_status(results[0])


def _exec(
    program: list[str], is_module: bool, watch: bool, record: Path | None, no_guard: bool, **for_install: Any
) -> int:
    from .tools.exec.launcher import launch

    if no_guard and for_install:
        raise FxlabError("--no-guard rules out the guard's own options")
    first, *arguments = _program("exec", program)
    if watch and not record:
        record = Path(f"fxlab-watch-{os.getpid()}.json")
    return launch(first, arguments, is_module=is_module, guarded=not no_guard, record=record, **for_install)


def _guard(diff: bool, **for_install: Any) -> int:
    from . import guard

    try:
        guard.install(**for_install)
        # A patch that waits for an import has not been tried yet, and this command must not call it applied.
        for module in re.findall(r"waits in sys.meta_path for (\S+)", guard.diff()):
            importlib.import_module(module)
    except guard.CannotApply as error:
        say(str(error))
        return 1
    status = guard.status()
    if diff:
        sys.stdout.write(guard.diff())
    else:
        print(f"torch {sys.modules['torch'].__version__}")
        for name, (state, reason) in status.items():
            print(f"{name:<20}{state:<14}{reason}")
    return int(any(state == "cannot apply" for state, _ in status.values()))


def _triage(logs: list[str], form: Any) -> int:
    from .tools.triage.command import run

    return run(logs, form)


def _report(**given: Any) -> int:
    from .report.build import build

    return build(**given)


def _lab(folder: Path | None, for_jupyter: list[str], **address: str | None) -> int:
    from .report.jupyter import open_lab

    return open_lab(folder, [f"--{name}={value}" for name, value in address.items() if value] + for_jupyter)


def _matrix(json: bool, typed: str, **given: Any) -> int:
    from .experiment.races import matrix

    with contextlib.redirect_stdout(sys.stderr):  # what a remedy prints must not spoil the JSON
        results = matrix(progress=True, **given)
    return _show(results, json, typed, ("hazard", "remedy", "torch", "outcome", "detail"))


def _bench(remedy: list[str] | None, workload: str | None, json: bool, typed: str, **given: Any) -> int:
    from .experiment.throughput import bench

    if given["forced"]:
        remedy, workload = remedy or ["none", "guard"], workload or "attention"
        given["slices"] = 0
    results = bench(remedy, workload=workload or "train", progress=True, **given)
    columns = (
        "arm" if given["release_gil"] else "remedy",
        "dynamic",
        "outcome",
        "ktok_s",
        "warm_up_seconds",
        "peak_memory_mb",
        "compiles",
        "eager_calls",
        "survivors",
        "detail",
    )
    return _show(results, json, typed, columns)


def _record(names: list[str], output: Path, device: str, minutes: float | None) -> int:
    from .experiment.recorder import named, record

    return UNFINISHED if record(named(names), output, device, minutes) else 0


def _show(results: Results, json: bool, typed: str, columns: tuple[str, ...]) -> int:
    results.header["command"] = typed
    if json:
        sys.stdout.write(results.to_json())
    else:
        rows = [columns, *(["-" if r.get(key) is None else str(r[key]) for key in columns] for r in results)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        print(f"\n{results.provenance}.")
    return INTERRUPTED if results.header.get("interrupted") else 0
