import threading

from fxlab import guard
from fxlab.experiment.harness import gates

from .helpers import WAIT


def case_two_threads_can_make_a_kernels_first_launch():
    """With stand-in launchers. The second thread comes while the first is timing them."""
    import triton
    from torch._inductor.runtime import hints, triton_heuristics

    from fxlab.experiment.hazards.autotuner import _Launcher
    from fxlab.experiment.hazards.kernel import add_one

    meta = {"device": hints.DeviceProperties("cuda", 0, 132, 90), "signature": {}, "constants": {}}
    configs = [triton.Config({"BLOCK": size}) for size in (16, 32)]
    kernel = triton_heuristics.CachingAutotuner(
        add_one, meta, configs, None, [], False, hints.HeuristicType.POINTWISE, inductor_meta={}
    )
    kernel.launchers, launches, tunings = [_Launcher(config, int) for config in configs], [], []
    second = threading.Thread(target=kernel.run, args=(launches,), kwargs={"stream": 0})

    def time_launchers(*args, **kwargs):
        tunings.append(threading.current_thread())
        if len(tunings) == 1:
            second.start()
            gates.hold(lambda: not second.is_alive(), [second], WAIT)
        return {launcher: float(rank) for rank, launcher in enumerate(kernel.launchers)}

    guard.install()
    kernel.benchmark_all_configs = time_launchers
    kernel.run(launches, stream=0)
    second.join(WAIT)
    assert (len(tunings), len(launches)) == (1, 2)
