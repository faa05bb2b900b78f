"""No torch.compile: two threads call flex attention with gradients, and one stops in the trace that this runs."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.attention import flex_attention

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
flex_attention._validate_device = lambda *_: None  # lets a CPU take the path that a GPU takes
tracing, called = threading.Event(), threading.Event()
create_node = torch.fx.Tracer.create_node


def gate(tracer, kind, *args, **kwargs):
    in_trace = torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    if kind == "output" and in_trace and threading.current_thread() is not threading.main_thread():
        tracing.set()
        called.wait(60)
    return create_node(tracer, kind, *args, **kwargs)


def step():
    q, k, v = (torch.ones(1, 1, 128, 16, requires_grad=True) for _ in range(3))
    flex_attention.flex_attention(q, k, v).sum().backward()


def compile_once_the_other_traces(*args, **kwargs):  # uncompiled flex calls torch.compile itself
    if threading.current_thread() is threading.main_thread() and not others:
        others.append(ThreadPoolExecutor(1).submit(step))
        assert tracing.wait(60)
    return plain_compile(*args, **kwargs)


step()
plain_compile, others, died = torch.compile, [], []
torch.fx.Tracer.create_node, torch.compile = gate, compile_once_the_other_traces
try:
    step()
except Exception as error:
    died.append(str(error))
called.set()
others[0].exception(60)
print(json.dumps({"died": died}))
