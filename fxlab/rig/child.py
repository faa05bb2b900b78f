"""Get a throwaway process ready for an experiment."""

from typing import Any

from .. import remedies


def set_up(
    remedy: str | bytes = "none", when: str = "after-import", keep_device_guard: bool = True, **options: Any
) -> remedies.Remedy:
    """Import dynamo and land the remedy. Unless its guard is kept, `device-guard` strikes as threads exit."""
    chosen = remedies.load(remedy, when, options)
    chosen.reach("before-import")
    import torch._dynamo

    if keep_device_guard:
        getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()
    chosen.reach("after-import")
    return chosen
