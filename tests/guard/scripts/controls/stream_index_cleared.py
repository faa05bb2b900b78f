"""A warm call that uses a stream survives another thread's compile."""

import threading

import torch

inside, go, results = threading.Event(), threading.Event(), []


@torch.library.custom_op("stress::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    if threading.current_thread() is not threading.main_thread():
        inside.set()
        go.wait(30)
    return x.clone()


pause.register_fake(lambda x: torch.empty_like(x))


@torch.compile(backend="eager")
def on_stream(x, stream):
    x = pause(x)
    with stream:
        return x + 1


stream = torch.Stream("cpu")
on_stream(torch.ones(1), stream)
caller = threading.Thread(target=lambda: results.append(on_stream(torch.ones(1), stream)))
caller.start()
inside.wait(30)
torch.compile(lambda x: x * 2, backend="eager")(torch.ones(1))
go.set()
caller.join()
assert results, "the warm call died"
