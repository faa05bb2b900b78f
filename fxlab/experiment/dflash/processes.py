"""The same workloads with a process for each drafter: torchrun, and DistributedDataParallel to train."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import traceback
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from ...files import write_atomically
from ...processes.jobs import wait_until
from ...processes.lifetime import die_with_parent
from ...results import timeline
from ...results.environment import gpu_count
from ...results.outcomes import summary
from ..harness.child import set_up
from . import devices, forward_only
from .attention import Attention
from .batches import WAIT_SECONDS, Feed
from .meter import Lap, measure
from .process_setup import configure_process
from .settings import Settings
from .training import Replica, seeded_models


def run(settings: Settings) -> dict[str, Any]:
    folder = Path(os.environ["FXLAB_SCRATCH"])
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={settings.workers}"]
    one_machine = [
        "--nnodes=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    ranks = ["-m", __name__, json.dumps(vars(settings))]
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    # The runner's timeout ends this wait.
    done = subprocess.run([*torchrun, *one_machine, *ranks], capture_output=True, text=True, env=environment)
    reports = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("drafter-*.json"))}
    if done.returncode:
        failed = {name: report for name, report in reports.items() if "error" in report}
        detail = "; ".join(f"{name}: {report['error']}" for name, report in failed.items())
        tracebacks = {name: report["traceback"] for name, report in failed.items()}
        return {
            "outcome": "crash",
            "detail": detail or f"torchrun exited with status {done.returncode}",
            "tracebacks": tracebacks or {"torchrun": done.stderr[-8000:]},
            "survivors": 0,
        }
    laps, events, totals = [], [], Counter[str]()
    for report in reports.values():
        laps.append(Lap(**report["lap"]))
        events += report["events"]
        totals.update(report["counts"])
    return {**measure(settings, laps, {}), **totals, "timeline": sorted(events, key=lambda event: event["t"])}


def _work(settings: Settings, rank: int) -> dict[str, Any]:
    configure_process(settings.intra_op_threads, os.environ["TORCHINDUCTOR_CACHE_DIR"])
    plan = devices.plan(settings.device, gpu_count(), settings.workers)
    device = plan.drafters[rank]
    own_gpu = device != "cpu" and len(set(plan.drafters)) == settings.workers  # NCCL refuses to share one
    if device != "cpu":
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if own_gpu else "gloo", timeout=timedelta(seconds=WAIT_SECONDS)
    )

    def anyone(says: bool) -> bool:
        votes = torch.tensor([int(says)])
        distributed.all_reduce(votes)
        return bool(votes)

    attention, lap = Attention(settings, set_up(device=settings.device)), Lap(device)
    attention.enter_thread(rank)
    anyone(True)
    timeline.current = timeline.Timeline()  # every rank's clock starts together
    if settings.workload == "attention":
        batches = [forward_only.inputs(settings, length, device) for length in settings.lengths]
        forward_only.attend_freely(settings, attention, batches, rank, lap, lambda: anyone(True))
    else:
        target, model = seeded_models(settings)
        feed = Feed(settings, target, plan.targets[rank :: settings.workers] or plan.targets[:1], [rank])
        replica = Replica(settings, model, device, attention)
        replica.model = DistributedDataParallel(replica.model)

        def backward(step: int) -> None:
            lap.losses.append(replica.backward(feed.take(step, rank)))

        # DDP is not compiled here, so there is no graph for dynamo to split at its buckets.
        torch._dynamo.config.optimize_ddp = False
        replica.train(lap, feed, backward, anyone)
        feed.close()
    return {
        "lap": vars(lap),
        "counts": attention.counts(),
        "events": list(timeline.current.events),
    }


def _rank_main(settings: Settings) -> None:
    die_with_parent()  # torchrun gives each rank a session of its own, out of the runner's reach
    rank, folder = int(os.environ["RANK"]), Path(os.environ["FXLAB_SCRATCH"])
    threading.current_thread().name = name = f"drafter-{rank}"
    try:
        report = _work(settings, rank)
    except Exception as error:
        report = {"error": summary(error), "traceback": traceback.format_exc()}
    write_atomically(folder / f"{name}.json", json.dumps(report))
    if "error" in report:
        os._exit(1)
    # Destroying a gloo group can deadlock on the GIL, so the ranks just leave, once all have finished.
    wait_until(lambda: len(list(folder.glob("drafter-*.json"))) == settings.workers, WAIT_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    _rank_main(Settings(**json.loads(sys.argv[1])))
