"""Ordinary threaded jobs for `fxlab check`. Most have no gate, so the check has to supply the overlap."""

HEAD = """
import asyncio, contextlib, logging, queue, random, threading, time, torch
from concurrent.futures import ThreadPoolExecutor
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
fast = torch.compile(lambda x: x.sin() + 1, backend="aot_eager", dynamic=False)
def together(*works):
    with ThreadPoolExecutor(len(works)) as pool:
        [job.result() for job in [pool.submit(work) for work in works]]
def beside(background, work):
    running, done = threading.Event(), threading.Event()
    def again():
        while not done.wait(0.01):
            background(), running.set()
    def once():
        try:
            running.wait(60), work()
        finally:
            done.set()
    together(again, once)
"""

# Each with the verdict that it earns on torch 2.11.
CORRECT = {
    "warm pool": (
        "no-overlap",
        """
fast(torch.ones(2))
together(*[lambda: [fast(torch.ones(2)) for _ in range(50)]] * 4)
""",
    ),
    "one lock": (
        "nothing-found",
        """
lock = threading.Lock()
def serve(n):
    x = torch.ones(n)
    with lock:
        fast(x)
beside(lambda: torch.ones(3).sum(), lambda: together(*[lambda n=n: serve(n) for n in (2, 3)]))
""",
    ),
    "producer with its own generator": (
        "nothing-found",
        """
own = torch.Generator().manual_seed(0)
beside(lambda: torch.randn(4, generator=own), lambda: fast(torch.ones(4)))
""",
    ),
    "heartbeat": (
        "no-overlap",
        """
dropout = torch.compile(nn.Sequential(nn.Dropout()), backend="aot_eager")
beside(lambda: logging.debug("alive"), lambda: dropout(torch.randn(4)))
""",
    ),
    "has the guard": (
        "nothing-found",
        """
import fxlab.guard; fxlab.guard.install()
layer = nn.Linear(2, 2); fast(torch.ones(2))
beside(lambda: (fast(torch.randn(2)), layer(torch.ones(2)), random.random()), lambda: fast(torch.ones(3)))
""",
    ),
    "checkpoints with batch norm": (
        "nothing-found",
        """
shared = nn.Linear(8, 8)
def train():
    block = nn.Sequential(shared, nn.BatchNorm1d(8), nn.GELU())
    for reentrant in (False, True) * 10:
        checkpoint(block, torch.randn(4, 8, requires_grad=True), use_reentrant=reentrant).sum().backward()
together(train, train)
""",
    ),
    "dropout on one thread": (
        "nothing-found",
        """
block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8))
def train():
    for reentrant in (False, True) * 5:
        checkpoint(block, torch.randn(4, 8, requires_grad=True), use_reentrant=reentrant).sum().backward()
beside(lambda: None, train)
""",
    ),
    "settings on purpose": (
        "no-overlap",
        """
torch.set_default_dtype(torch.float64)
lock = threading.Lock()
def work():
    torch.backends.cudnn.benchmark = True
    for _ in range(20):
        with lock, sdpa_kernel(SDPBackend.MATH), sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            time.sleep(0.001)
fast(torch.ones(2)), together(work, work, work)
""",
    ),
    "a pool that handles bad requests": (
        "no-overlap",
        """
fast(torch.ones(2))
async def main():
    calls = [asyncio.to_thread(fast, torch.ones(2)), asyncio.to_thread(int, "x")]
    assert isinstance((await asyncio.gather(*calls, return_exceptions=True))[1], ValueError)
asyncio.run(main())
""",
    ),
    "data loader workers": (
        "no-overlap",
        """
data = torch.utils.data.TensorDataset(torch.randn(16, 2))
for (x,) in torch.utils.data.DataLoader(data, 4, num_workers=2):
    fast(x)
""",
    ),
}

# Each with its verdict, and the kind of a finding in the plain run.
AT_RISK = {
    "a caught error": (
        "needs-guard",
        "race-error",
        """
layer, x = nn.ReLU(), torch.ones(1)
def serve():
    try:
        layer(x)
    except Exception:
        pass
beside(serve, lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Tanh())))
""",
    ),
    "a loader that draws": (
        "needs-guard",
        "draws-rewound",
        """
beside(lambda: torch.randn(2), lambda: fast(torch.ones(2)))
""",
    ),
    "a dtype for a moment": (
        "needs-guard",
        "setting-left",
        """
changed, compiling, restored = (threading.Event() for _ in range(3))
def load():
    torch.set_default_dtype(torch.bfloat16), changed.set(), compiling.wait(60)
    torch.set_default_dtype(torch.float32), restored.set()
def backend(graph, inputs):
    compiling.set(), restored.wait(60)
    return graph
together(load, lambda: (changed.wait(60), torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))))
""",
    ),
    "duplicates": (
        "needs-guard",
        "eager",
        """
torch._dynamo.config.recompile_limit = 3
plain = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
for n in (2, 3):
    together(*[lambda: plain(torch.ones(n))] * 3)
""",
    ),
    "serving a model that is being exported": (
        "needs-guard",
        "export-call",
        """
net, x = nn.Linear(2, 2), torch.ones(2)
def serve():
    with contextlib.suppress(Exception):
        net(x)
beside(serve, lambda: torch.export.export(net, (x,)))
""",
    ),
}
