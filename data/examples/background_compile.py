"""Compile each new input shape on a background thread, and answer eagerly until its graph is ready.

The function runs twice for a new shape, so this is for inference with no side effects. A compile beside other
threads is not safe in plain torch, so call fxlab.guard.install() first.
"""

import atexit
import contextlib
import contextvars
import ctypes
import gc
import queue
import sys
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves

SWITCH_SECONDS = 20e-6  # how long a request waits for the GIL, after each operator, while a compile runs
MOST_SHAPES = 10_000  # of one function; any later one is left to the graphs that exist
jobs, _lock = queue.Queue(maxsize=16), threading.Lock()


def compile_in_background(function, **compile_options):
    """Return what to call in place of `function`. The `compile_options` go to torch.compile."""
    own = torch._dynamo.external_utils.wrap_inline(function)
    own.__code__ = own.__code__.replace()  # graphs are kept on the code object, so it must not be shared
    compiled, if_ready, seen = torch.compile(own, **compile_options), torch._dynamo.run(own), set()

    def call(*args, **kwargs):
        result = if_ready(*args, **kwargs)  # uses any graph that fits, and never compiles
        autocast = [
            (on, torch.get_autocast_dtype(on)) for on in ("cpu", "cuda") if torch.is_autocast_enabled(on)
        ]
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), tuple(autocast), gpu
        shape = (modes, *kwargs, *map(_describe, tree_leaves((args, kwargs))))
        if shape not in seen and len(seen) < MOST_SHAPES:
            with _lock, contextlib.suppress(queue.Full):  # a later call tries again
                if shape not in seen:
                    jobs.put_nowait((contextvars.copy_context(), modes, compiled, args, kwargs))
                    seen.add(shape)
                if not any(thread.name == "background compile" for thread in threading.enumerate()):
                    worker = threading.Thread(target=_work, name="background compile", daemon=True)
                    worker.start()
                    atexit.register(_stop, worker)
        return result

    return call


def _describe(value):
    if isinstance(value, torch.Tensor):
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.requires_grad,
            value.is_inference(),
        )
    return value if isinstance(value, (int, float, str)) else type(value)


def _work():
    while True:
        context, (inference, grad, autocast, gpu), compiled, args, kwargs = jobs.get()
        with contextlib.ExitStack() as stack:
            stack.callback(jobs.task_done)
            stack.callback(sys.setswitchinterval, sys.getswitchinterval() + 1e-9)  # or it is rounded down
            sys.setswitchinterval(SWITCH_SECONDS)
            if not gc.get_freeze_count():  # a full collection would hold the GIL while it scans all of torch
                gc.freeze()
                stack.callback(gc.unfreeze)
            # A graph is used only under the modes and the config that it was compiled with.
            for mode in (
                torch.inference_mode(inference),
                torch.set_grad_enabled(grad),
                torch.cuda.device(gpu),
            ):
                stack.enter_context(mode)
            for device_type, dtype in autocast:
                stack.enter_context(torch.autocast(device_type, dtype))
            try:
                context.run(compiled, *args, **kwargs)
            except Exception as error:
                warnings.warn(
                    f"a background compile failed, so that shape stays eager: {error}", stacklevel=1
                )
        del args, kwargs


def _stop(worker):
    """Python can abort if it exits while a thread is inside torch, so interrupt the compile first."""
    if jobs.unfinished_tasks:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident), ctypes.py_object(SystemExit))
        worker.join(2)
