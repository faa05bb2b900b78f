"""Everything that defines one run of a workload. Imports no torch, so the client can check it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...errors import FxlabError, require_choice, require_count

WORKLOADS = ("train", "attention")
DEVICES = ("auto", "cpu", "cuda")
PROFILES = ("quick", "full")
DYNAMIC = {"auto": None, "false": False, "true": True}  # and what torch.compile takes for each
CACHES = ("kernels", "cold", "warm")
COUNTED = (
    "workers",
    "anchors",
    "block",
    "kv_heads",
    "layers",
    "intra_op_threads",
    "recompile_limit",
    "variants",
)


@dataclass(frozen=True)
class Settings:
    workload: str = "train"
    device: str = "cpu"
    workers: int = 3
    lengths: tuple[int, ...] = (512, 640, 896)  # context lengths
    dynamic: str = "auto"  # torch's default; "false" makes a graph for each length
    anchors: int = 32  # blocks drafted per sequence
    block: int = 16
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    layers: int = 2
    steps: int = 0  # train at least this many steps before steady state is timed
    slices: int = 3  # of steady state, each timed by itself
    slice_seconds: float = 0.7
    seed: int = 0
    intra_op_threads: int = 1
    cpp_wrapper: bool = False  # on a CPU; the default wrapper holds the GIL while a kernel runs
    recompile_limit: int = 8
    # kernels: every graph is traced, but C++ binaries are reused. cold: nothing is. warm: graphs are too.
    cache: str = "kernels"
    warm_lengths: int = 1  # how many lengths the remedies warm-up and warm-cache compile beforehand
    forced: bool = False  # park drafter-0 inside a recompile while the others call (attention only)
    # Attention only: the threads race on this many lengths together, then meet each later one in turn.
    racing_lengths: int | None = None
    serial: bool = False  # the control: one thread does every drafter's work
    per_thread_graphs: bool = False  # emulates on a CPU dynamo's guard on the GPU's index
    variants: int = 1  # with per_thread_graphs: kinds of call that each need their own graphs
    one_gpu: bool = False  # all threads share the first GPU, however many there are
    dropout: float = 0.0  # in each of the drafter's layers
    own_rng: bool = False  # this and the next are options of the guard
    release_gil: bool = False

    def __post_init__(self) -> None:
        require_choice("dynamic", self.dynamic, DYNAMIC)
        require_choice("cache", self.cache, CACHES)
        for name in COUNTED:
            require_count(name, getattr(self, name))
        for name in ("steps", "slices", "slice_seconds"):
            if not isinstance(value := getattr(self, name), (int, float)) or not value >= 0:
                raise FxlabError(f"{name} must be a number of at least 0, not {value!r}")
        if self.heads % self.kv_heads:
            raise FxlabError(f"kv_heads must divide heads, and {self.kv_heads} does not divide {self.heads}")
        if not self.lengths or min(self.lengths) < self.anchors + self.block:
            raise FxlabError(f"each of lengths must be at least anchors + block, not {self.lengths!r}")
        if self.forced and (
            self.workload != "attention" or self.serial or min(self.workers, len(self.lengths)) < 2
        ):
            raise FxlabError("forced needs the attention workload, two threads and two lengths")

    @property
    def width(self) -> int:
        """Of the models' hidden states."""
        return self.heads * self.head_dim

    @property
    def tokens_per_batch(self) -> int:
        """The token that Ktok/s counts: one query position of a draft block."""
        return self.anchors * self.block


def fitted(settings: Settings, gigabytes: float, gpus: int) -> Settings:
    """Halve the sequences until unfused attention, in all the drafters on one GPU, takes under half of it."""
    sharing = math.ceil(settings.workers / gpus)
    while settings.anchors > 32 and sharing * _unfused_gigabytes(settings) > gigabytes / 2:
        lengths = tuple(length // 2 for length in settings.lengths)
        settings = replace(settings, lengths=lengths, anchors=settings.anchors // 2)
    return settings


def _unfused_gigabytes(settings: Settings) -> float:
    """An estimate: three float32 tables of scores, and as many again for a backward."""
    scores = settings.heads * settings.tokens_per_batch * (max(settings.lengths) + settings.tokens_per_batch)
    return scores * (24 if settings.workload == "train" else 12) / 2**30


# Sizes that differ from the defaults above. A GPU needs the paper's sizes to be kept busy.
SIZES: dict[tuple[str, str], dict[str, object]] = {
    ("cpu", "attention"): {"lengths": (1536, 1792, 2048), "anchors": 64, "kv_heads": 4},
    ("cpu", "train"): {},
    ("cuda", "attention"): {"lengths": (9216, 10240, 12288), "anchors": 512, "heads": 16, "kv_heads": 4},
    ("cuda", "train"): {
        "lengths": (2048, 3072, 4096),
        "anchors": 512,
        "heads": 16,
        "kv_heads": 4,
        "layers": 5,
    },
}
