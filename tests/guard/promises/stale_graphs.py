import collections
import enum
import itertools
import sys
import types

import torch
from torch import nn
from torch._dynamo.backends.registry import lookup_backend

from fxlab import guard

from .helpers import busy_company, compiled, guards_warnings, in_thread, raises, run_thread

X = torch.arange(1.0, 5.0)
SCALE = 2


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


def changes():
    """By name: a function, and a change to something that it reads."""
    knobs = types.SimpleNamespace(t=0.5, bias=None, act=torch.sin, mode=Mode.SUM, name="a", gone=3, dims=(0,))
    knobs.own, knobs.weight, knobs.frozen = (lambda x: x + 1), torch.ones(4), torch.ones(4)
    options, steps, flags, nested = {"k": 2}, [torch.sin], {"double"}, {"sizes": [[1, 2]]}
    window, order = collections.deque([1.0]), {"a": 1.0, "b": 2.0}
    shrinking, net, linear = [1.0, 2.0], nn.Sequential(nn.Tanh()), nn.Linear(4, 4)
    dropout, resized, cast = nn.Dropout(1.0), nn.Linear(4, 4), nn.Linear(4, 4)

    class Scaled:
        factor = 2

    def set_(name, value, owner=knobs):
        return lambda: setattr(owner, name, value)

    scaled = Scaled()
    return {
        "training": (lambda x: dropout(x), dropout.eval),
        "float": (lambda x: x / knobs.t, set_("t", 2.0)),
        "global": (lambda x: x * SCALE, lambda: globals().update(SCALE=SCALE + 1)),
        "None": (lambda x: x * 2 if knobs.bias is None else x + knobs.bias, set_("bias", 1.5)),
        "builtin": (lambda x: knobs.act(x), set_("act", torch.cos)),
        "function": (lambda x: knobs.own(x), set_("own", lambda x: x - 1)),
        "enum": (lambda x: x.sum() if knobs.mode is Mode.SUM else x.mean(), set_("mode", Mode.MEAN)),
        "string": (lambda x: x + (knobs.name == "a"), set_("name", "b")),
        "tuple": (lambda x: x.view(2, 2).sum(knobs.dims), set_("dims", (1,))),
        "new attribute": (lambda x: x + getattr(knobs, "extra", 0), set_("extra", 1)),
        "hasattr": (lambda x: x + hasattr(knobs, "more"), set_("more", 1)),
        "deleted attribute": (lambda x: x + getattr(knobs, "gone", 0), lambda: delattr(knobs, "gone")),
        "class attribute": (lambda x: x * scaled.factor, set_("factor", 3, Scaled)),
        "dict value": (lambda x: x.topk(options["k"])[0].sum(), lambda: options.update(k=3)),
        "dict key": (lambda x: x + options.get("shift", 0), lambda: options.update(shift=1)),
        "dict order": (lambda x: x * next(iter(order.values())), lambda: order.update(a=order.pop("a"))),
        "longer list": (lambda x: sum(step(x) for step in steps), lambda: steps.append(torch.cos)),
        "shorter list": (lambda x: x * sum(shrinking), shrinking.pop),
        "nested list": (lambda x: x * nested["sizes"][0][1], lambda: nested["sizes"][0].reverse()),
        "set": (lambda x: x * 2 if "double" in flags else x, flags.clear),
        "deque": (lambda x: x * sum(window), lambda: window.append(2.0)),
        "submodule": (lambda x: net(x), lambda: net.__setitem__(0, nn.ReLU())),
        "new layer": (lambda x: net(x), lambda: net.append(nn.Sigmoid())),
        "no bias": (lambda x: linear(x), set_("bias", None, linear)),
        "requires_grad": (lambda x: x + knobs.frozen.requires_grad, knobs.frozen.requires_grad_),
        "dtype": (lambda x: cast(x.to(cast.weight.dtype)), cast.double),
        "shape": (lambda x: x * len(knobs.weight), set_("data", torch.ones(7), knobs.weight)),
        "parameter": (lambda x: x * len(resized.bias), set_("bias", nn.Parameter(torch.ones(9)), resized)),
    }


def compiled_beside(function, before=(), after=(), **options):
    """Another thread takes the next of these steps before each run of the backend, and after it."""
    before, after, graphs = iter(before), iter(after), []

    def backend(graph, inputs):
        graphs.append(graph)
        in_thread(next(before, int))
        compiled = lookup_backend("aot_eager")(graph, inputs)
        in_thread(next(after, int))
        return compiled

    return torch.compile(function, backend=backend, **options), graphs


def stale(**options):
    found = []
    for name, (function, change) in changes().items():
        fast, graphs = compiled_beside(function, after=[change], **options)
        try:
            fast(X)
            if not torch.equal(fast(X), function(X)) or len(graphs) > 2:
                found.append(name)
        except Exception as error:
            found.append(f"{name}: {error}")
    return found


def case_later_calls_follow_whatever_changed_during_a_compile():
    guard.install()
    with guards_warnings() as said:
        assert (found := stale()) == [], found
    assert said == []


def case_without_the_patch_most_of_those_graphs_are_stale():
    guard.install(skip=["stale_graphs"])
    assert len(found := stale(fullgraph=True)) > 20, found


def case_a_value_that_changes_between_two_reads_of_one_trace_and_changes_back():
    guard.install()
    layers, moves = [torch.sin], [list.pop, lambda layers: layers.append(torch.cos)]

    @torch.compiler.assume_constant_result
    def other_thread_moves():
        return bool(moves) and in_thread(moves.pop(), layers) and None

    def function(x):
        other_thread_moves()
        x = x * len(layers)
        other_thread_moves()
        return x

    fast = torch.compile(function, backend="eager")
    assert [fast(X).tolist() for _ in range(2)] == [X.tolist()] * 2 and not moves


def case_a_weight_that_is_frozen_only_while_the_backend_runs_keeps_its_gradient():
    guard.install()
    layer = nn.Linear(4, 4)
    freeze, thaw = (lambda: layer.weight.requires_grad_(False)), layer.weight.requires_grad_
    fast, _ = compiled_beside(lambda x: layer(x).sum(), [freeze], [thaw])
    fast(X)
    fast(X).backward()
    assert torch.equal(layer.weight.grad, X.expand(4, 4))


def case_a_thread_that_lives_only_during_the_compile_counts():
    guard.install()
    model = nn.Dropout(1.0)
    fast = torch.compile(lambda x: model(x), backend=lambda graph, _: (run_thread(model.eval), graph)[1])
    fast(X)
    assert torch.equal(fast(X), X)


def case_a_step_counter_that_dynamo_makes_symbolic_gets_a_graph():
    guard.install()
    state = types.SimpleNamespace(step=2)
    count = itertools.repeat(lambda: setattr(state, "step", state.step + 1))
    fast, graphs = compiled_beside(lambda x, state: x * state.step, after=count)
    with guards_warnings() as said:
        for _ in range(5):
            assert torch.equal(fast(X, state), X * state.step)
    assert (len(graphs), said) == (2, [])


def case_a_value_that_never_rests_ends_uncompiled_at_the_recompile_limit():
    guard.install()
    state = types.SimpleNamespace(name="a")
    count = itertools.repeat(lambda: setattr(state, "name", state.name + "a"))
    fast, graphs = compiled_beside(lambda x: x * len(state.name), after=count)
    with guards_warnings() as said:
        for _ in range(20):
            assert torch.equal(fast(X), X * len(state.name))
    assert len(graphs) == torch._dynamo.config.recompile_limit + 2
    assert len(said) == 1 and ".name while <lambda> compiles" in said[0], said


def case_with_fullgraph_such_a_graph_serves_one_call():
    guard.install()
    model = nn.Dropout(1.0)
    fast, graphs = compiled_beside(
        lambda x: model(x), after=[model.eval, model.train, model.eval], fullgraph=True
    )
    assert not fast(X).any() and len(graphs) == 3
    assert torch.equal(fast(X), X) and torch.equal(fast(X), X) and len(graphs) == 4


def case_a_function_whose_globals_are_not_its_modules_is_traced_once():
    guard.install()
    unpickled = types.FunctionType((lambda x: x * SCALE).__code__, {**globals(), "SCALE": 7})
    with busy_company():
        fast, graphs = compiled_beside(lambda x: unpickled(x))
        assert torch.equal(fast(X), X * 7) and len(graphs) == 1


def case_a_compile_that_fails_by_itself_is_not_tried_again():
    tries = []

    def broken(graph, inputs):
        tries.append(graph)
        raise ValueError("a broken backend")

    guard.install()
    with busy_company(), raises(Exception, "a broken backend"):
        torch.compile(lambda x: x * len([*iter(x)]) * SCALE, backend=broken)(X)
    assert len(tries) == 1


def case_a_compiles_own_changes_cause_no_second_trace():
    guard.install()
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    with busy_company():
        fast, graphs = compiled_beside(lambda x: model(x.expand(2, 4)).sum())
        fast(X).backward()
        assert len(graphs) == 1
        fast, graphs = compiled_beside(torch.optim.Adam(model.parameters()).step)
        fast()
        assert len(graphs) == 1


def case_a_backend_that_changes_the_model_runs_once():
    def backend(graph, inputs):
        runs.append(model.eval())
        model[1].p = 0.25
        return graph

    guard.install()
    model, runs = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), []
    with busy_company():
        torch.compile(lambda x: model(x), backend=backend)(X)
    assert len(runs) == 1


def case_inductors_freezing_may_erase_the_weights_beside_a_thread():
    guard.install()
    model = nn.Sequential(nn.Linear(4, 4)).eval()
    torch._inductor.config.freezing = torch._inductor.config.freezing_discard_parameters = True
    torch._inductor.config.fx_graph_cache = False  # a cached graph would erase nothing
    with torch.no_grad(), busy_company():
        expected, fast = model(X), torch.compile(model)
        assert torch.allclose(fast(X), expected) and torch.allclose(fast(X), expected)
    assert type(model[0].weight) is not nn.Parameter


def case_the_names_that_dynamo_adds_to_the_globals_are_no_change():
    graphs, module = [], sys.modules.setdefault("scaling", types.ModuleType("scaling"))
    exec(
        "def scaled(x):\n"
        "    for name, value in globals().items():\n"
        "        x = x * value if name == 'SCALE' else x\n"
        "    return x",
        vars(module),
    )
    module.SCALE = 2
    guard.install()
    fast = compiled(module.scaled, lambda graph, _: graphs.append(graph) or graph)
    assert in_thread(fast, torch.ones(1)).item() == 2 and len(graphs) == 1


def case_what_dynamo_itself_changes_while_it_traces_is_no_race():
    def tangent(x):
        return torch.func.jvp(torch.sin, (x,), (x,))[1]

    def dual(x):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(torch.autograd.forward_ad.make_dual(x, x) * 2)[1]

    def annotated(x):
        with torch.fx.traceback.annotate({"stage": 1}):
            return x + torch.fx.traceback.has_preserved_node_meta()

    def observe(function):
        torch._dynamo.reset()
        graphs = []
        fast = compiled(function, lambda graph, _: graphs.append(graph) or graph.forward)
        return [fast(torch.ones(1)).item() for _ in range(3)], len(graphs)

    functions = tangent, dual, annotated
    expected = list(map(observe, functions))
    guard.install()
    assert list(map(observe, functions)) == expected
    assert [in_thread(observe, function) for function in functions] == expected
