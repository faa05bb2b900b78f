"""A seeded program gives the same numbers with and without a logging thread that never draws."""

import logging.handlers
import queue

import torch
from torch import nn

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
records, listening = queue.Queue(), []


def backend(graph, inputs):  # draws nothing; one log line is written while the compile runs
    if listening:
        records.put(logging.makeLogRecord({"msg": "compiling"}))
        with records.all_tasks_done:
            assert records.all_tasks_done.wait_for(lambda: not records.unfinished_tasks, 30)
    return graph.forward


def run():
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.LazyLinear(4), nn.Dropout())
    torch.compile(lambda x: model(x), backend=backend)(torch.ones(2))
    return torch.rand(2).tolist()


alone = run()
listening.append(logging.handlers.QueueListener(records, logging.NullHandler()))
listening[0].start()
beside = run()
print(alone, beside)
assert alone == beside
