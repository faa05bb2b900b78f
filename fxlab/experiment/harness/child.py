"""Get a throwaway process ready for an experiment."""

import os
from typing import Any

from ... import remedies


def set_up(
    remedy: str | bytes = "none",
    when: str = "after-import",
    keep_device_guard: bool = True,
    device: str = "cpu",
    **options: Any,
) -> remedies.Remedy:
    """Import dynamo, and apply the remedy with its options.

    `keep_device_guard` registers torch's stand-in device on this thread, so that the `device-guard` hazard
    cannot spoil another experiment. An experiment on the CPU sees no GPU, so it runs alike on every host.
    """
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    chosen = remedies.load(remedy, when, options)
    chosen.reach("before-import")
    import torch._dynamo

    if keep_device_guard:
        getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()
    chosen.reach("after-import")
    return chosen
