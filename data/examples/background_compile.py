"""Compile on a background thread, and answer eagerly until a graph is ready.

The function runs once for each call, on the caller's thread. The background thread only traces it, and stops
before the graph would run. A compile beside other threads is not safe in plain torch, so call
fxlab.guard.install() first.
"""

import atexit
import contextlib
import contextvars
import ctypes
import functools
import queue
import sys
import threading
import warnings

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils._pytree import tree_leaves

SWITCH_SECONDS = 20e-6  # how long a request waits for the GIL, after each operator, while a compile runs
MOST_TRIES = 40  # background calls in a row after which no caller has used a graph
COPY_DEPTH = 8  # anything deeper in an argument is traced as it is by then
jobs, _lock = queue.Queue(maxsize=16), threading.Lock()
_copied = contextvars.ContextVar("copied", default=None)  # set only in a background compile


class _GraphIsReady(BaseException):
    """Ends the background call. Dynamo has stored the graph, and has not yet applied any side effect."""


def compile_in_background(function, backend="inductor", **compile_options):
    """Return what to call in place of `function`. Its `calls` counts the compiled calls and the eager ones.

    The `backend` and the `compile_options` are torch.compile's, but `fullgraph` is always on.
    """
    calls, waiting, failed = {"compiled": 0, "eager": 0}, set(), set()
    tries = 0

    def entry(*args, **kwargs):
        if not torch.compiler.is_dynamo_compiling():  # so no graph fits this call
            return run_eagerly(args, kwargs)
        torch.empty(0)  # with no operator there would be no graph to stop at
        return function(*args, **kwargs)

    def run_eagerly(args, kwargs):
        if _copied.get() is not None:
            raise RuntimeError("dynamo skipped it")
        with _lock:
            calls["eager"] += 1
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        kind = frozenset((type(x), x.layout, x.is_nested, x.dtype) for x in tensors)
        modes = _current_modes()
        key = (kind, modes, *(x.shape for x in tensors if not x.is_nested))
        if kind in failed or key in waiting or jobs.full():
            return function(*args, **kwargs)
        copies = {}
        before = _snapshot((args, kwargs), copies)
        result = function(*args, **kwargs)  # if it raises, there is nothing worth compiling
        context = contextvars.copy_context()  # it holds the caller's dynamo config
        context.run(_copied.set, copies)
        with _lock, contextlib.suppress(queue.Full):  # a later call tries again
            if key not in waiting:
                jobs.put_nowait(functools.partial(context.run, compile_for, key, *before))
                waiting.add(key)
                _start_the_worker()
        return result

    def compile_for(key, args, kwargs):
        nonlocal tries
        kind, modes = key[:2]
        try:
            tries += 1
            if tries > MOST_TRIES:
                raise RuntimeError("its graphs fit no call, as when it reads a global that each call changes")
            if kind not in failed:
                with contextlib.suppress(_GraphIsReady), _in_modes(*modes):
                    compiled(*args, **kwargs)
        except Exception as error:
            failed.add(kind)
            if len(failed) == 1:
                warnings.warn(f"a background compile failed, so such calls stay eager: {error}", stacklevel=1)
        finally:
            with _lock:
                waiting.discard(key)

    def stopping_backend(graph, inputs, **settings):
        _refuse_if_unsafe(InstructionTranslator.current_tx().output)
        run_graph = _compile_graph(backend, graph, inputs, **settings)

        def run(*args):
            nonlocal tries
            if _copied.get() is not None:
                raise _GraphIsReady
            tries = 0
            with _lock:
                calls["compiled"] += 1
            return run_graph(*args)

        return run

    # Dynamo keeps graphs by code object, and the shapes that it has seen by name, so neither may be shared.
    entry.__code__ = entry.__code__.replace(co_name=f"entry_{id(entry)}")
    compiled = torch.compile(entry, backend=stopping_backend, **{**compile_options, "fullgraph": True})
    if_ready = torch._dynamo.run(entry)  # uses any graph that fits, and never compiles

    # Callers such as Hugging Face's generate() read the signature to decide what to pass.
    @functools.wraps(getattr(function, "forward", function), updated=())
    def call(*args, **kwargs):
        return if_ready(*args, **kwargs)

    call.calls = calls
    return call


def _snapshot(x, copies, depth=COPY_DEPTH):
    """Copy the containers and plain objects in `x`, since the call may change them, as it does a KV cache.

    Tensors are shared, because a trace does not write to them. `copies` gets each original and its copy.
    """
    if id(x) in copies:
        return copies[id(x)][1]
    if depth == 0:
        return x
    if type(x) is tuple:
        return tuple(_snapshot(item, copies, depth - 1) for item in x)
    if type(x) is list:
        copy = [_snapshot(item, copies, depth - 1) for item in x.copy()]
    elif type(x) is dict:
        copy = {name: _snapshot(item, copies, depth - 1) for name, item in x.copy().items()}
    elif _is_plain_object(x):
        copy = object.__new__(type(x))
        vars(copy).update(_snapshot(vars(x), copies, depth))
    else:
        return x
    return copies.setdefault(id(x), (x, copy))[1]


def _is_plain_object(x):
    """Whether all of its state is in its __dict__, and a copy can come and go unnoticed. A model is not."""
    cls = type(x)
    is_ordinary = cls.__new__ is object.__new__ and cls.__getattribute__ is object.__getattribute__
    has_more = callable(x) or hasattr(cls, "__del__") or getattr(cls, "__slots__", ())
    return is_ordinary and not has_more and hasattr(x, "__dict__")


def _refuse_if_unsafe(trace):
    if trace.random_calls:  # dynamo makes these draws before it calls the graph
        raise RuntimeError("it draws from Python's random")
    if _copied.get().keys() & trace.side_effects.id_to_variable.keys():  # the trace took one object for two
        raise RuntimeError("it also reaches one of its arguments by another route, such as a global")


def _compile_graph(backend, graph, inputs, **settings):
    if backend == "inductor":
        # With eager's random numbers, a seeded answer does not depend on whether the graph was ready.
        of_the_mode = torch._inductor.list_mode_options(settings.get("mode", "default"))
        settings = {"config_patches": {"fallback_random": True, **of_the_mode, **settings.get("options", {})}}
    return torch._dynamo.lookup_backend(backend)(graph, inputs, **settings)


def _current_modes():
    casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    casts = tuple((device_type, torch.get_autocast_dtype(device_type)) for device_type in casting)
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), casts, gpu


@contextlib.contextmanager
def _in_modes(inference, grad, casts, gpu):
    """A graph is used only in the modes that it was compiled in."""
    with contextlib.ExitStack() as stack:
        for device_type, dtype in casts:
            stack.enter_context(torch.autocast(device_type, dtype))
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), torch.cuda.device(gpu):
            yield


def _start_the_worker():
    if not any(thread.name == "background compile" for thread in threading.enumerate()):
        threading.Thread(target=_work, name="background compile", daemon=True).start()


def _work():
    atexit.register(_stop, threading.current_thread())
    while True:
        job = jobs.get()
        usual = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            job()
        finally:
            del job  # it holds the caller's tensors
            sys.setswitchinterval(usual + 1e-9)  # or it is rounded down
            jobs.task_done()


def _stop(worker):
    """Python can abort if it exits while a thread is inside torch, so interrupt the compile first."""
    if jobs.unfinished_tasks:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident), ctypes.py_object(SystemExit))
        worker.join(2)
