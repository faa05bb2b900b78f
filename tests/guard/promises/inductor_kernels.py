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


def case_each_later_step_of_tuning_is_locked_too():
    """With stand-in launchers. The second thread comes while the first is in that step."""
    import triton
    from torch._inductor.runtime import hints, triton_heuristics

    from fxlab.experiment.hazards.autotuner import _Launcher
    from fxlab.experiment.hazards.kernel import add_one

    def tunings_in(method, switch, mark):
        meta = {"device": hints.DeviceProperties("cuda", 0, 132, 90), "signature": {}, "constants": {}}
        config, tunings = triton.Config({"BLOCK": 16}), []
        kernel = triton_heuristics.CachingAutotuner(
            add_one, meta, [config], None, [], False, hints.HeuristicType.POINTWISE, inductor_meta={}
        )
        kernel.launchers, kernel.inductor_meta[switch] = [_Launcher(config, int)], True
        second = threading.Thread(target=kernel.run, args=([],), kwargs={"stream": 0})

        def tune(launcher, *args, **kwargs):
            tunings.append(launcher)
            if len(tunings) == 1:
                second.start()
                gates.hold(lambda: not second.is_alive(), [second], WAIT)
            setattr(config, mark, True)
            return launcher

        setattr(kernel, method, tune)
        kernel.run([], stream=0)
        second.join(WAIT)
        return len(tunings)

    guard.install()
    assert tunings_in("coordinate_descent_tuning", "coordinate_descent_tuning", "found_by_coordesc") == 1
    if hasattr(triton_heuristics.CachingAutotuner, "_combo_sequential_autotune"):
        assert tunings_in("_combo_sequential_autotune", "combo_tuning_groups", "found_by_combo_autotune") == 1
