"""Describe the machine and the torch that results came from. Nothing here names the user or the host."""

import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any


def describe(ask_cuda: bool = True) -> dict[str, Any]:
    """Asking starts CUDA, after which a forked child cannot use it."""
    import torch

    gpus = gpu_count() if ask_cuda else 0
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = None
    return {
        "torch": torch.__version__.partition("+")[0],
        "torch_build": str(torch.__version__),
        "triton": triton,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(gpus)],
        **(
            {"gpu_gigabytes": round(torch.cuda.get_device_properties(0).total_memory / 2**30)} if gpus else {}
        ),
    }


def gpu_count() -> int:
    """Those that work. Under a driver that is too old for this torch, device_count() still lists them."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def torch_folder() -> dict[str, list[int]]:
    """As bytes, because text in an answer is shortened for sharing."""
    import torch

    return {"path": list(os.fsencode(os.path.dirname(torch.__file__)))}


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
