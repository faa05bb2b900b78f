"""Three threads each warm up, then meet at a barrier. The last starts while the first is in its trace."""

import json
import threading

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
tracing, late_one_is_through = threading.Event(), threading.Event()
all_warm, died = threading.Barrier(3), []


@torch.compiler.allow_in_graph
def gate(x):
    if get_proxy_mode() and not tracing.is_set():
        tracing.set()
        late_one_is_through.wait(3)  # under a remedy that makes it queue, it never is
    return x.sin()


def drafter(is_late):
    try:
        assert not is_late or tracing.wait(60)
        step(torch.ones(2))
    except RuntimeError as error:
        return died.append(str(error))
    finally:
        if is_late:
            late_one_is_through.set()
    all_warm.wait(60)


step = torch.compile(lambda x: gate(x), backend="aot_eager")
threads = [threading.Thread(target=drafter, args=(n == 2,), daemon=True) for n in range(3)]
for thread in threads:
    thread.start()
for _ in range(600):
    threads[0].join(0.1)
    if died and all_warm.n_waiting == 3 - len(died):
        break
print(json.dumps({"died": died, "left at the barrier": all_warm.n_waiting}))
