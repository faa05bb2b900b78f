"""data/examples/background_compile.py is fit to copy. Each program runs under the guard, on each torch."""

import pytest
from conftest import ROOT

from fxlab.experiment.scripts import run_script

START = f"""
import sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import torch
sys.path.insert(0, {str(ROOT / "data" / "examples")!r})
from background_compile import compile_in_background, jobs

graphs, used, entered, go_on = [], [], threading.Event(), threading.Event()
go_on.set()

def backend(graph, inputs):
    graphs.append(threading.current_thread().name)
    entered.set()
    assert go_on.wait(60)
    return lambda *args: used.append(threading.current_thread().name) or graph(*args)

def settle():
    with jobs.all_tasks_done:
        assert jobs.all_tasks_done.wait_for(lambda: not jobs.unfinished_tasks, 120)

net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
"""
PROGRAMS = {
    "threads get eager's values from Inductor's graphs": """
def model(x):
    return net(x), torch.compiler.is_compiling()
serve = compile_in_background(model)
def client(number):
    with torch.no_grad():
        answers = [(x, *serve(x)) for x in (torch.randn(rows + number, 4) for rows in range(2, 30))]
    assert all(torch.allclose(y, net(x), atol=1e-6) for x, y, _ in answers)
    return {compiled for _, _, compiled in answers}
with ThreadPoolExecutor(4) as pool:
    assert False in set().union(*pool.map(client, range(4), timeout=120))
    settle()
    assert set().union(*pool.map(client, range(4), timeout=120)) == {True}
settle()
""",
    "no caller waits, one shape compiles once, and the queue is bounded": """
serve, interval = compile_in_background(net, backend=backend), sys.getswitchinterval()
go_on.clear()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(serve, [torch.ones(2, 4)] * 8, timeout=60))
assert entered.wait(60) and jobs.qsize() == 0 and sys.getswitchinterval() < interval
for rows in range(3, 60):
    serve(torch.ones(rows, 4))
assert jobs.qsize() == 16
go_on.set()
settle()
assert graphs == ["background compile"] * 2 and sys.getswitchinterval() == interval
""",
    "the graph fits the caller's modes and config": """
from functools import partial
serve, x = compile_in_background(net, backend=backend), torch.ones(2, 4)
for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")):
    with mode():
        serve(x), settle(), used.clear()
        assert torch.equal(serve(x), net(x)) and used == ["MainThread"], mode
torch._dynamo.config.automatic_dynamic_shapes = False
serve = compile_in_background(net, backend=backend)
graphs.clear()
for rows in (5, 6, 7):
    serve(torch.ones(rows, 4)), settle()
assert len(graphs) == 3
""",
    "a failure is reported once": """
serve, interval = compile_in_background(net, backend=lambda *_: 1 / 0), sys.getswitchinterval()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(3):
        assert torch.equal(serve(torch.ones(4)), net(torch.ones(4)))
        settle()
assert sum("ZeroDivisionError" in str(w.message) for w in caught) == 1 and sys.getswitchinterval() == interval
""",
    "the process exits during a compile that never ends": """
def endless(graph, inputs):
    entered.set()
    while True:
        torch.ones(64, 64) @ torch.ones(64, 64)
compile_in_background(net, backend=endless)(torch.ones(4))
assert entered.wait(60)
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_background_compile(each_torch, name):
    result = run_script(START + PROGRAMS[name], "guard", python=each_torch.python, timeout=240, fresh=True)
    assert result.outcome == "ok", "\n".join([result.detail, *result.tracebacks.values()])
