"""Compile what fxlab would run on an H100, with no GPU. Nothing is launched.

python for_sm90.py prints, as JSON, the size of each binary that Triton made.
"""

import json
import os
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention
from triton.backends.compiler import GPUTarget

from fxlab.experiment.dflash.forward_only import inputs
from fxlab.experiment.dflash.settings import SIZES, Settings
from fxlab.experiment.hazards.kernel import add_one

H100 = GPUTarget("cuda", 90, 32)
PROPERTIES = SimpleNamespace(
    name="stand-in H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 * 2**30,
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 * 2**20,
)


def flex_graphs(settings):
    """The drafter's forward and backward, traced on the meta device: autograd refuses fake CUDA tensors."""
    graphs = []

    def keep(graph, examples):
        graphs.append((graph, examples))
        return graph

    *tensors, mask = inputs(settings, max(settings.lengths), "meta")
    flex = torch.compile(flex_attention.flex_attention, backend=aot_autograd(fw_compiler=keep), dynamic=False)
    with mock.patch.object(flex_attention, "_validate_device", lambda *_: None):
        out = flex(*(x.requires_grad_() for x in tensors), block_mask=mask.blocks, enable_gqa=True)
        out.backward(torch.empty_like(out))
    return graphs


def compile_for_cuda(graph, examples):
    for node in (node for part in graph.modules() for node in part.graph.nodes):
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda:0"))
    for part in graph.modules():
        part.recompile()
    with FakeTensorMode(shape_env=ShapeEnv()), torch.no_grad():
        fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0") for x in examples]
        on_cuda = make_fx(graph)(*fakes)
    compile_fx(on_cuda, fakes, config_patches={"force_disable_caches": True, "compile_threads": 1})


def stand_ins(binaries):
    def note_binaries(tuner):
        for made in tuner.compile_results:
            binaries[tuner.inductor_meta["kernel_name"]] = len(made.kernel.asm["cubin"])

    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: H100))
    return [
        torch._inductor.config.patch(use_static_cuda_launcher=False),
        mock.patch("torch.cuda.get_device_properties", lambda *_: PROPERTIES),
        mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
        mock.patch.object(CudaInterface, "get_device_properties", lambda *_: PROPERTIES),
        mock.patch.object(CudaInterface, "is_bf16_supported", lambda **_: True),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", lambda *_: PROPERTIES),
        mock.patch.object(CachingAutotuner, "_make_launchers", note_binaries),
        mock.patch.object(CachingAutotuner, "_dynamic_scale_rblock", lambda _: None),
    ]


if __name__ == "__main__":
    source = triton.compiler.ASTSource(
        add_one, {"values": "*fp32", "n": "i32", "BLOCK": "constexpr"}, {"BLOCK": 32}
    )
    found = {"add_one": {"add_one": len(triton.compile(source, target=H100).asm["cubin"])}}
    for workload in ("attention", "train"):
        graphs = flex_graphs(Settings(**SIZES["cuda", workload]))
        for direction, graph in zip(("forward", "backward"), graphs, strict=True):
            with ExitStack() as stack:
                for stand_in in stand_ins(found.setdefault(f"{workload} {direction}", {})):
                    stack.enter_context(stand_in)
                compile_for_cuda(*graph)
    print(json.dumps(found), flush=True)
    os._exit(0)
