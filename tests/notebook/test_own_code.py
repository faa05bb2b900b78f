"""A reader's code, spread over the cells of a real kernel, runs in a throwaway process as it would there."""

import pytest
from jupyter_client.manager import start_new_kernel

SET_UP = """
import functools, os, signal, sys, time, torch
from fxlab.notebook.lab import Lab
lab = Lab("quick", "cpu", "", "")

def as_remedy(function):
    result = lab.run("nested-trace", function)
    assert result.outcome == "ok", result.tracebacks
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def cell(folder):
    """Runs a cell, and returns what it showed, with its error. It is interrupted when it shows `until`."""
    manager, client = start_new_kernel(cwd=folder)

    def run(code, fails=False, until=None):
        shown = []

        def note(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("evalue") or str(content.get("data", "")))
            if until and until in shown[-1]:
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=note, timeout=120, allow_stdin=False)
        assert (reply["content"]["status"] == "error") == fails, "".join(shown)
        return "".join(shown)

    try:
        run(SET_UP)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_each_cell_keeps_its_own_lines(cell):
    cell("def double(x):\n    return x * 2\n\ndef fail():\n    raise KeyError('here')")
    cell("def decoy(x):\n    return x + 100\n\nscripted = lambda: torch.jit.script(double)(torch.ones(2))")
    assert "[2.0, 2.0]" in cell("lab.guarded(scripted).tolist()")
    assert "in fail\n    raise KeyError('here')" in cell("lab.guarded(lambda: fail())", fails=True)
    assert "in fail\n    raise KeyError('here')" in cell("lab.run('nested-trace', lambda: fail());")


def test_the_kernels_folder_variables_and_modules(cell, folder):
    for name in ("beside.py", "library/on_path.py", "next/beside.py", "next/later.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"def where(): return {name!r}")
    cell("from beside import where; sys.path.append(os.path.abspath('library')); os.environ['GONE'] = '1'")
    cell("%cd next\n%env MINE=new\ndel os.environ['GONE']")
    cell("""
def look(name):
    import later, on_path
    with open(name, "w") as file:
        print(where(), later.where(), on_path.where(), os.environ["MINE"], os.environ.get("GONE"), file=file)
""")
    cell("lab.guarded(look, 'guarded.txt'); as_remedy(lambda: look('remedy.txt'))")
    for name in ("guarded.txt", "remedy.txt"):
        assert (folder / "next" / name).read_text() == "beside.py next/later.py library/on_path.py new None\n"


def test_a_variable_that_torch_reads_as_it_loads(cell):
    cell("%env TORCHDYNAMO_VERBOSE=1")
    assert "True" in cell("lab.guarded(lambda: torch._dynamo.config.verbose)")


def test_cached_functions_and_arguments(cell):
    cell("@functools.cache\ndef fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)")
    cell("class Lazy:\n    @functools.cached_property\n    def value(self):\n        return fib(10)")
    cell("assert lab.guarded(fib, 80) == fib(80); as_remedy(lambda: Lazy().value)")
    assert "needs a function" in cell("lab.guarded(fib(3))", fails=True)


def test_prints_are_whole_shown_at_once_and_outlive_the_process(cell):
    assert cell("lab.guarded(lambda: print('é' * 30_000))") == "é" * 30_000 + "\n"
    assert "bytes cut" in cell("lab.run('nested-trace', lambda: print('x' * 30_000)).printed[:50]")
    cell("def last_words(then):\n    print('so far', end='')\n    then()")
    assert "so far" in cell("lab.guarded(last_words, os.abort)", fails=True)
    for call in ("lab.guarded(last_words, signal.pause)", "as_remedy(lambda: last_words(signal.pause))"):
        assert "so far" in cell(call, fails=True, until="so far")


def test_each_remedy_has_a_row_of_its_own(cell):
    cell("def fix(n, scale=1): pass")
    remedies = "[functools.partial(fix, 1), functools.partial(fix, 2, scale=3), lambda: 1, lambda: 2]"
    names = cell(f"[result.remedy for result in lab.matrix('config-lost', {remedies})]")
    assert "['fix(1)', 'fix(2, scale=3)', '<lambda>', '<lambda> (2)']" in names


def test_a_remedy_that_hangs_is_waited_for_once_and_shows_where(cell):
    cell("def stuck():\n    signal.pause()")
    assert "in stuck" in cell("found = lab.matrix(['rng-rewind', 'nested-trace'], stuck, timeout=4)")
    assert "['hang', 'invalid']" in cell("[result.outcome for result in found]")
    assert "tracebacks" in cell("from fxlab import plots; str(plots.grid(found).texts)")


def test_interrupting_the_set_up_raises_no_second_error(cell, folder):
    (python := folder / "interrupts").write_text("#!/bin/sh\nkill -INT $PPID\nexec sleep 60")
    python.chmod(0o755)
    assert "AttributeError" not in cell(f"Lab('quick', 'cpu', '', {str(python)!r})", fails=True)
