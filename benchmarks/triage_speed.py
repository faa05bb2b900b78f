"""Time `fxlab triage` against `grep -E` on generated logs, and report its peak memory.

python benchmarks/triage_speed.py [--megabytes 100 1000] [--kind training] [--repeat 3]
"""

import argparse
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLES = Path(__file__).parent.parent / "data" / "logs"
INCIDENT_GREP = ["grep", "-E", "RuntimeError|FX|compile_wrapper|eval_frame"]
TRIAGE = [sys.executable, "-c", "import sys, fxlab.tracebacks.command as c; sys.exit(c.run(sys.argv[1:]))"]
KINDS = {
    "training": "training output, with one sample log in each megabyte",
    "wordy": "the same, but each line holds the word Error",
    "tracebacks": "nothing but the sample logs",
}


def write_log(path: Path, kind: str, megabytes: int) -> None:
    rng = random.Random(0)
    samples = [log.read_bytes() for log in sorted(SAMPLES.glob("*.log"))]
    metric = "RelError" if kind == "wordy" else "grad_norm"
    filler = "".join(
        f"2026-03-01 10:{step // 60 % 60:02}:{step % 60:02} INFO [drafter-{step % 3}] Epoch 1 step {step} "
        f"loss {rng.random():.4f} {metric} {rng.random():.3f} lr 3.0e-04 {rng.uniform(18, 22):.1f} Ktok/s\n"
        for step in range(10_000)
    ).encode()
    with path.open("wb") as log:
        while log.tell() < megabytes * 10**6:
            log.write(rng.choice(samples) + (b"" if kind == "tracebacks" else filler))


def measure(command: list[str], output: Path) -> tuple[float, float]:
    """Seconds and peak megabytes. The output goes to a file, since grep stops early when given /dev/null."""
    with output.open("wb") as sink:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=sink, stderr=sink)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{output.read_text()[-2000:]}")
    return seconds, usage.ru_maxrss / (10**6 if sys.platform == "darwin" else 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    kinds = "; ".join(f"{kind}: {meaning}" for kind, meaning in KINDS.items())
    parser.add_argument("--kind", choices=KINDS, nargs="+", default=["training"], help=kinds)
    parser.add_argument("--repeat", type=int, default=3, help="the best of this many runs is shown")
    options = parser.parse_args()
    if min(options.repeat, *options.megabytes) < 1:
        parser.error("--repeat and --megabytes must be at least 1")
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "train.log"), Path(folder, "output")
        start_up = min(measure([*TRIAGE, str(SAMPLES / "incident_grep.log")], output)[0] for _ in range(3))
        print(f"start-up {start_up:.2f} s\nkind           MB   grep s  triage s   ratio  peak MB")
        for kind in options.kind:
            for megabytes in options.megabytes:
                write_log(log, kind, megabytes)
                runs = [
                    (measure([*INCIDENT_GREP, str(log)], output)[0], *measure([*TRIAGE, str(log)], output))
                    for _ in range(options.repeat)
                ]
                grep, ours, peaks = zip(*runs, strict=True)
                print(
                    f"{kind:<11}{megabytes:>6}{min(grep):>9.2f}{min(ours):>10.2f}"
                    f"{min(ours) / min(grep):>7.1f}x{max(peaks):>9.0f}"
                )


if __name__ == "__main__":
    main()
