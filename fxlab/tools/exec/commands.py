"""Tell a Python script, which `fxlab exec` runs in its own process, from any other command."""

import importlib.util
import os
import re
import shlex
import shutil
import sys

from ...errors import FxlabError, file_errors

SHELL_SUFFIXES = (".sh", ".bash")


def command_line(words: list[str]) -> list[str] | None:
    """What to execute for these words, or None if the first is a Python script."""
    program, *arguments = words
    # Like an activated environment, but PATH comes first, as it does in the user's shell.
    installed = shutil.which(program) or shutil.which(program, path=os.path.dirname(sys.executable))
    if os.path.isfile(program):
        return _for_a_file(os.path.abspath(program), arguments)
    if installed and not os.path.exists(os.path.join(program, "__main__.py")):
        return [installed, *arguments]
    if os.path.exists(program):
        return None
    is_module = program.isidentifier() and importlib.util.find_spec(program)
    hint = f". To run a module, write: -m {program}" if is_module else ""
    raise FxlabError(f"cannot open {program!r}: no such file, and no such command on PATH{hint}")


def _for_a_file(path: str, arguments: list[str]) -> list[str] | None:
    with file_errors(f"cannot open {path!r}"), open(path, "rb") as file:
        first_line = file.readline(200)
    if first_line.startswith(b"\x7fELF"):
        return [path, *arguments]
    # A command such as torchrun names its environment's Python. A script that names none runs on ours.
    names_an_interpreter = first_line.startswith(b"#!") and not re.search(rb"/env .*python", first_line)
    if names_an_interpreter and not path.endswith(".py"):
        return [*shlex.split(os.fsdecode(first_line[2:])), path, *arguments]  # it need not be executable
    return [shutil.which("bash") or "sh", path, *arguments] if path.endswith(SHELL_SUFFIXES) else None
