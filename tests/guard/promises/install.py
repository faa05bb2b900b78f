import math
import operator
import queue
import random
import re
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.thread import _WorkItem
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention

from fxlab import guard
from fxlab.experiment.studies.shared_state import snapshot
from fxlab.guard.editing import hooks

from .helpers import WAIT, a_compile, compiled, parked, raises


def everything():
    """Every attribute of torch, and the code of every function, plus what the guard touches elsewhere."""
    from triton.runtime.autotuner import Autotuner

    found = snapshot()
    for name, value in list(found.items()):
        while type(value) is type(everything):
            found[name := name + ".code"] = value.__code__
            value = vars(value).get("__wrapped__")
    found.update(
        {f"type of {name}": type(m) for name, m in list(sys.modules.items()) if name.startswith("torch")}
    )
    found.update({f"Autotuner.{name}": value for name, value in vars(Autotuner).items()})
    elsewhere = (
        threading.Thread.start,
        random.getstate,
        random.setstate,
        _WorkItem.__init__,
        _WorkItem.run,
        queue.Queue.put,
        queue.Queue.get,
    )
    return {**found, **{function.__qualname__: function.__code__ for function in elsewhere}}


def differences(before):
    after = everything()
    changed = [name for name in before if name not in after or after[name] is not before[name]]
    # Each edited module keeps one inert name, so that a frame which is running edited code can finish.
    return changed + [
        name for name in after.keys() - before if not name.endswith(("__annotations__", "._fxlab_guard"))
    ]


def load_what_install_loads():
    import importlib

    guard.install()  # it waits for some modules, and looks up some operators for the first time
    for name in re.findall(r"sys.meta_path for (\S+)", guard.diff()):
        importlib.import_module(name)
    guard.uninstall()
    torch.cuda.device_count()
    everything()


def case_uninstall_restores_the_very_same_objects():
    load_what_install_loads()
    before = everything()
    guard.install()
    assert len(differences(before)) > 10
    guard.install()
    guard.uninstall()
    assert differences(before) == []
    assert {status.state for status in guard.status().values()} == {"not installed"}


def case_a_failed_install_changes_nothing():
    from fxlab.guard.patches import triton_autotuner

    load_what_install_loads()
    before = everything()
    triton_autotuner.apply = lambda edits: 1 / 0
    try:
        guard.install()
    except ZeroDivisionError:
        assert differences(before) == []
    else:
        raise AssertionError("install hid the error")


def case_a_patch_that_cannot_apply_warns_and_the_rest_stay():
    fx.traceback.get_current_meta.__code__ = (lambda: {}).__code__
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        guard.install()
    status = guard.status()
    assert status["node_meta"].state == "cannot apply"
    assert "get_current_meta" in status["node_meta"].reason
    assert any("node_meta" in str(warning.message) for warning in caught)
    assert status["module_calls"].state == "applied"
    assert "_fxlab_guard" not in fx.traceback.annotate.__wrapped__.__code__.co_names


def case_status_follows_the_features_of_this_torch():
    guard.install()
    states = {name: status.state for name, status in guard.status().items()}
    assert "cannot apply" not in states.values()
    shared_flag = "_is_fx_tracing_flag" in vars(fx._symbolic_trace)
    assert states["tracing_flag"] == ("applied" if shared_flag else "not needed")


def case_works_when_installed_after_wrapping_and_again_after_uninstall():
    graphs = []
    fast = compiled(lambda x: x * 2, lambda graph, _: graphs.append(graph) or graph.forward, dynamic=True)
    fast(torch.ones(2))
    for _ in range(2):
        guard.uninstall()
        guard.install()
        with parked(lambda: fx.symbolic_trace(lambda x: x + 1)):
            assert fast(torch.ones(2)).tolist() == [2, 2]
    guard.uninstall()
    assert fast(torch.ones(2)).tolist() == [2, 2]
    assert len(graphs) == 1
    assert torch._dynamo.config.assume_static_by_default


def case_one_thread_traces_the_same_graphs():
    class Leaves(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, nn.ReLU)

    def graphs():
        model, q = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(1, 1, 4, 4)
        return [
            str(Leaves().trace(model)),
            fx.symbolic_trace(lambda x: x / math.sqrt(x.size(0))).code,
            make_fx(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))(torch.ones(2)).code,
            make_fx(lambda t: flex_attention(t, t, t))(q).code,
            make_fx(lambda x: torch.autograd.grad(x.sin().sum(), x))(torch.ones(2, requires_grad=True)).code,
        ]

    expected = graphs()
    guard.install()
    assert graphs() == expected


def case_compiled_code_may_use_what_the_guard_patches():
    def replays(x):
        state = random.getstate()
        random.setstate(state)
        torch.random.set_rng_state(torch.random.get_rng_state())
        return x + 1 + torch.initial_seed() % 1

    def patches(x):
        with torch._dynamo.config.patch(recompile_limit=3):
            return x + torch._dynamo.config.recompile_limit

    def annotates(x):
        with fx.traceback.annotate({"a": 1}):
            return x + torch.compiler.is_compiling() + torch.compiler.is_exporting()

    def starts_a_thread(x):
        (thread := threading.Thread(target=int)).start()
        thread.join(WAIT)
        return x + 1

    def asks(x):
        asked = fx.traceback.has_preserved_node_meta(), fx._symbolic_trace.is_fx_tracing()
        return x + sum(asked) + len(fx.traceback.get_current_meta())

    def queues(x):
        items = queue.Queue()
        items.put(x + 1)
        return items.get() + 1

    def traces(x):
        return fx.symbolic_trace(nn.ReLU())(x + 1) + make_fx(torch.sin)(x)(x)

    def attempt(function, **options):
        torch._dynamo.reset()
        breaks, graphs = torch._dynamo.utils.counters["graph_break"], []
        breaks.clear()
        torch._dynamo.utils.warn_once_cache.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                fast = compiled(function, lambda graph, _: graphs.append(graph.code) or graph, **options)
                got = fast(torch.ones(1)).item()
            except Exception as error:
                got = type(error).__name__
        reasons = [re.sub("0x[0-9a-f]+", "", reason) for reason in breaks]
        return function.__name__, got, graphs, reasons, [str(warning.message) for warning in caught]

    def observe():
        functions = (replays, patches, annotates, starts_a_thread, asks, queues, traces)
        return [(attempt(function), attempt(function, fullgraph=True)) for function in functions]

    observe()  # some warnings come only once
    expected = observe()
    guard.install()
    differing = [pair for pair in zip(observe(), expected, strict=True) if pair[0] != pair[1]]
    assert not differing, differing


def case_no_object_is_swapped_for_another():
    load_what_install_loads()
    before = everything()
    guard.install()
    after = everything()
    swapped = {name for name in before if after[name] is not before[name]}
    others = {name for name in swapped if not isinstance(before[name], type(a_compile.__code__))}
    assert {name for name in others if not name.endswith(("_frame_count", ".generation"))} == {
        *["torch._C._ensureCUDADeviceGuardSet"] * (guard.status()["device_guard"].state == "applied"),
    }


def case_no_frame_is_added_to_a_stack():
    stacks = []

    class Looks(nn.Module):
        def forward(self, x):
            stacks.append([(frame.filename, frame.lineno) for frame in traceback.extract_stack()])
            return x + 1

    def backend(graph, inputs):
        Looks()(1)
        return graph

    model, x = nn.Sequential(Looks()), torch.ones(1)
    a_compile()  # the first one wraps Tracer.trace for good
    for prepare in (int, guard.install):
        prepare()
        torch._dynamo.reset()
        fx.symbolic_trace(model), make_fx(model)(x), compiled(torch.sin, backend)(x)
        torch.export.export(model, (x,))
    assert len(stacks) == 8
    assert stacks[:4] == stacks[4:], [
        set(old) ^ set(new) for old, new in zip(stacks, stacks[4:], strict=False)
    ]


def case_an_old_torch_gets_one_clear_line():
    torch.__version__ = "2.9.1+cpu"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        guard.install()
    assert [str(warning.message) for warning in caught] == [
        "fxlab.guard needs torch 2.11 or later, and this is torch 2.9.1+cpu: nothing is guarded"
    ]
    assert {status.state for status in guard.status().values()} == {"cannot apply"}


def applied():
    return [name for name, status in guard.status().items() if status.state == "applied"]


def case_only_and_skip_choose_patches_and_a_later_call_adds_more():
    guard.install(only=["export_load", "node_meta"], skip=["node_meta"])
    assert applied() == ["export_load"]
    assert guard.status()["node_meta"].state == "not installed"
    guard.install(only="global_settings")
    guard.install(only=["duplicate_compiles"], own_rng=True, strict=True)  # these two change one function
    assert applied() == ["duplicate_compiles", "global_settings", "export_load", "own_rng"]
    assert a_compile().shape == (3,)


def case_a_wrong_name_lists_the_real_ones():
    for options in ({"only": ["tracing-flag"]}, {"skip": ["tracing-flag"]}):
        with raises(ValueError, "unknown patch 'tracing-flag'; choose from: tracing_flag, module_calls"):
            guard.install(**options)
    assert applied() == []


def case_strict_raises_and_changes_nothing():
    load_what_install_loads()
    fx.traceback.get_current_meta.__code__ = (lambda: {}).__code__
    before = everything()
    with raises(guard.CannotApply, "cannot apply node_meta"):
        guard.install(strict=True)
    assert (differences(before), applied()) == ([], [])


def case_a_deferred_patch_that_fails_is_undone():
    from fxlab.guard.editing import import_hook
    from fxlab.guard.patches import cuda_graph_steps

    def break_it():
        sys.modules[trees].CUDAGraphTreeManager.update_generation.__code__ = (lambda self: None).__code__

    trees = "torch._inductor.cudagraph_trees"
    assert trees not in sys.modules
    import_hook.AfterImport(trees, break_it)
    guard.install()
    assert guard.status()["cuda_graph_steps"].state == "applied"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        __import__(trees)
    assert guard.status()["cuda_graph_steps"].state == "cannot apply"
    assert any("cannot apply cuda_graph_steps" in str(warning.message) for warning in caught)
    assert "_fxlab_guard" not in sys.modules[trees].mark_step_begin.__code__.co_names
    assert type(torch._dynamo.mutation_guard.GenerationTracker.generation) is not cuda_graph_steps.Counter
    assert "cuda_graph_steps" not in guard.diff()


def case_the_diff_names_every_change():
    load_what_install_loads()
    before = everything()
    assert guard.diff() == ""
    guard.install()
    text = guard.diff()
    headers = re.findall(r"(?m)^--- (\S+)$", text)
    for name in differences(before):
        if type(code := before.get(name)) is type(a_compile.__code__):
            outer = "." + code.co_qualname.partition(".<locals>")[0]
            assert any(header.endswith(outer) for header in headers), name
        elif ".code" not in name:
            assert name.rpartition(".")[2] in text, name
    assert {"threading.Thread.start", "torch.fx._symbolic_trace.Tracer.trace"} <= set(headers)
    assert re.search(r"(?m)^- +with _new_patcher.*\n(\+.*\n)*\+ +with _fxlab_guard.take_turns.patcher", text)


def case_threads_that_wait_in_edited_code_survive_uninstall():
    guard.install(own_rng=True)
    older_pool, pool, items = ThreadPool(1), ThreadPoolExecutor(2), queue.Queue(1)
    assert older_pool.apply(abs, (-1,)) == 1
    items.put(0)
    putting = pool.submit(items.put, 1)
    while not items.not_full._waiters and not putting.done():
        time.sleep(0.001)
    guard.uninstall()
    assert [items.get(timeout=WAIT), items.get(timeout=WAIT), putting.result(WAIT)] == [0, 1, None]
    assert older_pool.apply_async(abs, (-2,)).get(WAIT) == pool.submit(abs, -2).result(WAIT) == 2


def case_a_patch_that_is_skipped_takes_those_that_need_it():
    guard.install(skip=["tracing_flag"])
    status = guard.status()
    for name in ("module_calls", "take_turns", "export_isolation"):
        assert status[name].state == "not installed" and "which was left out" in status[name].reason
    guard.install()
    assert {"module_calls", "take_turns", "export_isolation"} <= set(applied())


def case_every_name_in_an_edit_leads_to_something():
    load_what_install_loads()
    guard.install(own_rng=True, release_gil=True, strict=True)
    paths = set(re.findall(r"_fxlab_guard\.(\w+(?:\.\w+)?)", guard.diff()))
    assert len(paths) > 50
    for path in paths:
        operator.attrgetter(path)(hooks)


def case_the_diff_gives_the_size_of_what_a_reviewer_must_read():
    guard.install(only=["export_load"])
    files = [
        Path(guard.__file__).parent / name for name in ("patches/export_load.py", "services/per_thread.py")
    ]
    lines_to_read = int(re.search(r"export_load +\| +\d+ \| +(\d+)", guard.diff())[1])
    assert lines_to_read > sum(len(file.read_text().splitlines()) for file in files)
