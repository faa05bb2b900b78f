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
    return net(x), torch.compiler.is_dynamo_compiling()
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
assert sum(serve.calls.values()) == 224 and serve.calls["compiled"] >= 112 and serve.calls["eager"]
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
    "each call has eager's side effects and draws, once": """
import random
def counts(x, state):
    state.calls += 1
    state.seen.append(1)
    state.total.add_(x)
    return torch.nn.functional.dropout(x) + torch.rand(4)
def has_no_operator(x, state):
    state.calls += 1
    return x
def never_fits(x, state):
    log.append(1)
    return x + len(log)
def draws_in_python(x, state):
    return x + random.random()
def breaks_the_graph(x, state):
    log.append(1)
    torch._dynamo.graph_break()
    return x + 1
def has_two_routes(x, state):
    state.calls += 1
    return x + own.calls
class State:
    def __init__(self):
        self.calls, self.seen, self.total = 0, [], torch.zeros(4)
def story(function):
    global log, own
    log, own, answers = [], State(), []
    torch.manual_seed(0), random.seed(0)
    for _ in range(45):
        answers.append(function(torch.ones(4), own).tolist())
        settle()
        own.seen.clear(), answers.append(len(log)), log.clear()
    return answers, own.calls, own.total.tolist(), torch.rand(1).item(), random.random()
compiles = (counts, has_no_operator)
for function in (*compiles, draws_in_python, breaks_the_graph, has_two_routes, never_fits):
    serve = compile_in_background(function, backend="inductor" if function is counts else "aot_eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert story(serve) == story(function), function
    said = [str(w.message) for w in caught if "stay eager" in str(w.message)]
    assert (bool(serve.calls["compiled"]), len(said)) == (function in compiles, function not in compiles), (
        function, serve.calls, said)
with torch.compiler.set_stance("force_eager"):
    assert story(compile_in_background(counts)) == story(counts)
""",
    "it keeps the signature, and takes any tensor and a bad request": """
import inspect
def double(x, *, by=2):
    return x * by
serve = compile_in_background(double, backend="aot_eager")
assert inspect.signature(serve) == inspect.signature(double)
assert inspect.signature(compile_in_background(net)) == inspect.signature(net.forward)
parts = [torch.ones(2, 3), torch.ones(4, 3)]
nested = [torch.nested.nested_tensor(parts, layout=layout) for layout in (torch.strided, torch.jagged)]
for x in [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), *nested] * 2:
    assert torch.equal(serve(x).values(), 2 * x.values())
    settle()
assert isinstance(ThreadPoolExecutor(1).submit(serve, torch.ones(2), by=None).exception(60), TypeError)
settle(), serve(torch.ones(2)), settle()
before = serve.calls["compiled"]
assert serve(torch.ones(2)).tolist() == [2, 2] and serve.calls["compiled"] == before + 1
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
    fresh = "exits" in name  # a fork would not run Python's own shutdown
    result = run_script(START + PROGRAMS[name], "guard", python=each_torch.python, timeout=240, fresh=fresh)
    assert result.outcome == "ok", "\n".join([result.detail, *result.tracebacks.values()])


GENERATE = """
from transformers import LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=50)
model = LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.5, eos_token_id=None)).eval()
def answer(seed):
    tokens = torch.randint(1, 50, (2, 5 + seed % 3), generator=torch.Generator().manual_seed(seed))
    tokens[0, :3] = 0  # padded on the left
    torch.manual_seed(seed)
    options = dict(attention_mask=(tokens != 0).long(), do_sample=True, max_new_tokens=6, pad_token_id=0)
    return model.generate(tokens, **options).tolist()
expected = [answer(seed) for seed in range(6)]
model.forward = serve = compile_in_background(model.forward, backend="aot_eager")
for _ in range(4):  # these run beside the compiles
    assert [answer(seed) for seed in range(6)] == expected
for _ in range(2):
    settle()
    eager = serve.calls["eager"]
    assert [answer(seed) for seed in range(6)] == expected
assert serve.calls["eager"] == eager and sum(serve.calls.values()) == 6 * 36, serve.calls
"""


def test_behind_generate_with_a_kv_cache_left_padding_and_seeded_sampling():
    result = run_script(START + GENERATE, "guard", timeout=400)
    assert result.outcome == "ok", "\n".join([result.detail, result.get("printed", "")])
