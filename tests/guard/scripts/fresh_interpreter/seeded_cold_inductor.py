"""A seeded program with no thread of its own keeps its random stream across a cold Inductor compile."""

import os
import random
import tempfile

import torch
from torch._inductor import config

config.compile_threads = 2  # the default is the number of cores
config.cpp_cache_precompile_headers = False  # only to save time
scale = torch.compile(lambda x: x * random.uniform(0, 1))
with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:  # a cold cache
    random.seed(0)
    scale(torch.ones(4))  # draws once
alone = random.Random(0)
alone.random()
assert random.random() == alone.random(), "the stream has skipped a draw"
