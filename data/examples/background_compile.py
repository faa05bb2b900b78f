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
        casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        casts = tuple((device_type, torch.get_autocast_dtype(device_type)) for device_type in casting)
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), casts, gpu
        shape = (modes, *kwargs, *map(_describe, tree_leaves((args, kwargs))))
        with _lock, contextlib.suppress(queue.Full):  # a later call tries again
            if shape not in seen and len(seen) < MOST_SHAPES:
                jobs.put_nowait((contextvars.copy_context(), modes, compiled, args, kwargs))
                seen.add(shape)
                if not any(thread.name == "background compile" for thread in threading.enumerate()):
                    threading.Thread(target=_work, name="background compile", daemon=True).start()
        return result

    return call


def _describe(x):
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_inference()
    return x if isinstance(x, (int, float, str)) else type(x)


def _work():
    atexit.register(_stop, threading.current_thread())
    while True:
        context, (inference, grad, casts, gpu), compiled, args, kwargs = jobs.get()
        with contextlib.ExitStack() as stack:
            stack.callback(jobs.task_done)
            stack.callback(sys.setswitchinterval, sys.getswitchinterval() + 1e-9)  # or it is rounded down
            sys.setswitchinterval(SWITCH_SECONDS)
            if not gc.get_freeze_count():  # a full collection would hold the GIL while it scans all of torch
                gc.freeze()
                stack.callback(gc.unfreeze)
            for device_type, dtype in casts:  # a graph is used only in the modes that it was compiled in
                stack.enter_context(torch.autocast(device_type, dtype))
            try:
                with torch.inference_mode(inference), torch.set_grad_enabled(grad), torch.cuda.device(gpu):
                    context.run(compiled, *args, **kwargs)
            except Exception as error:
                warnings.warn(f"a background compile failed; that shape stays eager: {error}", stacklevel=1)
        del args, kwargs


def _stop(worker):
    """Python can abort if it exits while a thread is inside torch, so interrupt the compile first."""
    if jobs.unfinished_tasks:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident), ctypes.py_object(SystemExit))
        worker.join(2)
