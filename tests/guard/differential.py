"""Compile, trace and export programs that torch ships, with and without the guard.

python differential.py [--modules N] [--every N] [--alone] prints what was compared, and every difference.
Each arm runs in a fork of this process, so even addresses and counters agree.
"""

import argparse
import faulthandler
import importlib.util
import json
import logging
import os
import random
import re
import sys
import tempfile
import threading
import traceback
import warnings

import torch
import torch._inductor.compile_fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters
from torch._export.db.examples import all_examples
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.hop_db import hop_db
from torch.utils._pytree import tree_leaves

from fxlab import guard


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def programs(modules):
    """By name, a function that makes a module and its arguments."""
    for name, case in sorted(all_examples().items()):
        yield f"example {name}", lambda case=case: (case.model, case.example_args, case.example_kwargs)

    def from_hop(info):
        # A generator left unfinished would switch grad mode whenever it is collected, even within a trace.
        [sample, *_] = info.sample_inputs("cpu", torch.float32, requires_grad=True)
        first = sample.input if isinstance(sample.input, tuple) else (sample.input,)
        return Call(info.op), (*first, *sample.args), {}

    for info in hop_db:
        yield f"hop {info.full_name}", lambda info=info: from_hop(info)

    def from_module(info):
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}
        sample = random.choice(info.module_inputs_func(info, **options))
        made, given = sample.constructor_input, sample.forward_input
        return info.module_cls(*made.args, **made.kwargs), given.args, given.kwargs

    for info in random.Random(0).sample(sorted(module_db, key=lambda info: info.name), modules):
        yield f"module {info.name}", lambda info=info: from_module(info)


def described(module):
    """The code, and what was recorded with each node."""
    nodes = [n for part in module.modules() if hasattr(part, "graph") for n in part.graph.nodes]
    keys = ("stack_trace", "nn_module_stack", "custom", "original_aten", "partitioner_tag")
    return [module.code, *(f"{node.name} {[node.meta.get(key) for key in keys]}" for node in nodes)]


def values(output):
    return [leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(output)]


def compile_with(transform):
    def observe(module, args, kwargs):
        graphs = []

        def keep(graph, inputs):
            graphs.append(described(graph))
            return graph.forward

        def backend(graph, inputs):
            keep(graph, inputs)
            return aot_autograd(fw_compiler=keep, bw_compiler=keep)(graph, inputs)

        def call(*args):
            return transform(lambda *args: module(*args, **kwargs), args)

        fast = torch.compile(call, backend=backend)
        outputs = tree_leaves(fast(*args))
        if needing := [out.sum() for out in outputs if getattr(out, "requires_grad", False)]:
            sum(needing).backward()
        seen = values([outputs, fast(*args), [weight.grad for weight in module.parameters()]])
        entries = len(_debug_get_cache_entry_list(call.__code__))
        return graphs, seen, entries, sorted(counters["graph_break"].items()), dict(counters["frames"])

    return observe


@torch.compiler.allow_in_graph
def noisy(x):
    return x * random.random()


def own_programs():
    """Torch's databases have none that draws or changes a setting while it is being compiled."""

    def sets_determinism(x):
        scale = 2 if torch.is_deterministic_algorithms_warn_only_enabled() else 3
        torch.use_deterministic_algorithms(not torch.are_deterministic_algorithms_enabled())
        return x * scale

    layers = lambda: torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.Dropout())  # noqa: E731
    makers = {
        "python's random": lambda: Call(lambda x: x * random.uniform(0, 1)),
        "allow_in_graph": lambda: Call(lambda x: noisy(x) + 1),
        "lazy module": layers,
        "determinism": lambda: Call(sets_determinism),
    }
    return [(name, lambda make=make: (make(), (torch.ones(2, 4),), {})) for name, make in makers.items()]


def language_models():
    """They read far more values than torch's small programs. None may look changed, and be traced twice."""
    if not importlib.util.find_spec("transformers"):  # the other releases' environments have only torch
        return []
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = torch.arange(8).view(2, 4)

    def make(kind):
        config = transformers.AutoConfig.for_model(kind, intermediate_size=16, use_cache=False, **sizes)
        return transformers.AutoModel.from_config(config).train(), (ids,), {"return_dict": False}

    return [(kind, lambda kind=kind: make(kind)) for kind in ("gpt2", "llama", "bert")]


def cold_inductor(module, args, kwargs):
    options = {"compile_threads": 2, "cpp_cache_precompile_headers": False}
    with torch._inductor.utils.fresh_cache(), torch._inductor.config.patch(options):
        return values(torch.compile(lambda *args: module(*args, **kwargs))(*args))


def autotuning_inductor(module, args, kwargs):
    """Inductor times its kernels on random inputs. Which one wins is luck, so the values are not compared."""
    with torch.no_grad(), torch._inductor.config.patch(freezing=True, force_disable_caches=True):
        shape = torch.compile(module, mode="max-autotune-no-cudagraphs")(*args).shape
    assert counters["inductor"]["select_algorithm_autotune"], "nothing was timed, so nothing was drawn"
    return shape


AUTOTUNED = {
    "linear": lambda: (torch.nn.Linear(16, 48).eval(), (torch.ones(4, 16),), {}),
    "batched product": lambda: (Call(torch.bmm), (torch.ones(2, 4, 16), torch.ones(2, 16, 48)), {}),
}


def shared_state():
    """The generators and the settings, as a program leaves them."""
    return [
        hash(tuple(torch.get_rng_state().tolist())),
        hash(random.getstate()[1]),
        torch.get_default_dtype(),
        torch.get_deterministic_debug_mode(),
        torch.get_float32_matmul_precision(),
        torch._inductor.config.deterministic,
        torch.is_anomaly_enabled(),
    ]


def over_a_batch(function, args):
    return torch.vmap(lambda first: function(first, *args[1:]), randomness="same")(args[0][None])


def traced_by(trace):
    def observe(module, args, kwargs):
        graph = trace(module, args, kwargs)
        return described(graph), values(graph(*args, **kwargs))

    return observe


def symbolic(module, args, kwargs):
    tracer = torch.fx.Tracer()
    tracer.record_stack_traces = True
    return torch.fx.GraphModule(module, tracer.trace(module))


WAYS = {
    "compile": compile_with(lambda function, args: function(*args)),
    "compile vmap": compile_with(over_a_batch),
    "symbolic_trace": traced_by(symbolic),
    "make_fx": traced_by(lambda module, args, kwargs: make_fx(module, record_stack_traces=True)(*args)),
    "export": traced_by(lambda module, args, kwargs: torch.export.export(module, args, kwargs).module()),
}
ALL_WAYS = {**WAYS, "cold inductor": cold_inductor, "autotuning inductor": autotuning_inductor}


def observe(make, way):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    random.seed(0)
    torch.use_deterministic_algorithms(False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            ran, seen = True, ALL_WAYS[way](*make())
        except Exception as error:
            ran, seen = False, (type(error).__name__, str(error).partition("\n")[0])
    warned = [(str(w.message), w.filename, w.lineno) for w in caught if w.category is not ResourceWarning]
    text = repr((seen, warned, shared_state()))
    return ran, re.sub(r"0x[0-9a-f]+|\d{12,}|[0-9a-f]{8}(_[0-9a-f]{4}){3}_[0-9a-f]{12}", "ADDRESS", text)


def start_arm(guarded, work, alone):
    file, log = tempfile.TemporaryFile("w+"), tempfile.TemporaryFile("w+")  # noqa: SIM115
    if pid := os.fork():
        return pid, file, log
    try:
        os.dup2(log.fileno(), 2)  # or the other arm's chatter would bury this one's traceback
        # After a fork, torch rebuilds its thread pool with no lock. Autograd's threads would race to do it.
        torch.set_num_threads(1)
        faulthandler.enable()
        faulthandler.dump_traceback_later(1500, exit=True)
        if guarded:
            guard.install()
            assert "cannot apply" not in {status.state for status in guard.status().values()}
        if not alone:  # the guard treats Python's generator differently beside other threads
            threading.Thread(target=heartbeat, daemon=True).start()
        seen = {}
        for name, make, way in work:
            print(name, file=sys.stderr)
            seen[name] = observe(make, way)
        json.dump(seen, file)
        file.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def finish_arm(pid, file, log):
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        log.seek(0)
        sys.exit(f"An arm ended with status {status}:\n{log.read()[-20000:]}")
    file.seek(0)
    return json.load(file)


def heartbeat():
    while not threading.Event().wait(0.01):
        pass


def first_difference(plain, guarded):
    at = next((n for n, (old, new) in enumerate(zip(plain, guarded, strict=False)) if old != new), 0)
    at = max(at - 150, 0)
    return {"plain": plain[at : at + 500], "guarded": guarded[at : at + 500]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--modules", type=int, default=20)
    parser.add_argument("--every", type=int, default=1, help="take one program in so many")
    parser.add_argument("--alone", action="store_true", help="without a heartbeat thread")
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # skips a probe that takes longer than the compiles
    chosen = list(programs(options.modules))[:: options.every] + own_programs()
    work = [(f"{way}: {name}", make, way) for name, make in chosen for way in WAYS]
    work += [(f"compile: {name}", make, "compile") for name, make in language_models() if not options.alone]
    work += [(f"cold inductor: {name}", make, "cold inductor") for name, make in own_programs()[::2]]
    work += [
        (f"autotuning inductor: {name}", make, "autotuning inductor") for name, make in AUTOTUNED.items()
    ]
    arms = [start_arm(guarded, work, options.alone) for guarded in (False, True)]
    plain = finish_arm(*arms[0])
    guarded = finish_arm(*arms[1])
    differences = {n: first_difference(plain[n][1], guarded[n][1]) for n in plain if plain[n] != guarded[n]}
    ran = {
        way: sum(ran for name, (ran, _) in plain.items() if name.startswith(f"{way}:")) for way in ALL_WAYS
    }
    models = [kind for kind in ("gpt2", "llama", "bert") if plain.get(f"compile: {kind}", [False])[0]]
    print(
        json.dumps(
            {"programs": len(chosen), "ran": ran, "models": models, "differences": differences}, indent=1
        )
    )
