"""The sample logs, their verdicts, and the forms in which logs really arrive."""

import csv
import io
import json
import re
from pathlib import Path

LOGS = Path(__file__).parents[2] / "data" / "logs"

# The verdict of each failure in a sample, and a hazard that each must name.
EXPECTED = {
    "cache_dropped": (["inconclusive"], "stale-graph"),
    "concurrent_exports": (["thread-bug"], "trace-vs-trace"),
    "graph_output_overwritten": (["inconclusive"], "cudagraph-step"),
    "lookalike_optimizer_hits_limit": (["inconclusive"], "duplicate-compile"),
    "truncated_while_written": (["thread-bug"], "trace-vs-module"),
    "capture_breaks_other_thread": (["thread-bug"] * 2, None),
    "limit_in_recompute": (["inconclusive"], "config-lost"),
    "failed_checkpoint_kills_neighbour": (["thread-bug"], None),
    "block_mask_beside_compile": (["thread-bug"], "mask-vs-compile"),
    "dynamo_switched_off": (["not-a-race"] * 2, None),
    "rank_checkpoint_num_threads": (["inconclusive"], "recompute-vs-compile"),
    "checkpoint_picks_other_graph": (["inconclusive"], "recompute-vs-compile"),
    "dataparallel_triton": (["thread-bug"], "triton-autotuner"),
    "rich_handler_padded": (["thread-bug"], "compile-vs-call"),
    "triton_allocator_unseen": (["not-a-race"], None),
    "worker_outlives_main": (["not-a-race"], None),
    "compile_after_thread_exit": (["thread-bug"] * 2, "device-guard"),
    "compile_during_import": (["inconclusive"], None),
    "fullgraph_warm_calls": (["thread-bug"] * 2, "fullgraph-count"),
    "lookalike_under_pytest": (["not-a-race"], None),
    "parallel_export_load": (["thread-bug"], "load-vs-load"),
    "race_in_rich_80_columns": (["inconclusive"], "compile-vs-call"),
    "race_under_pytest": (["thread-bug"], "trace-vs-call"),
    "config_patch_decorator": (["thread-bug"], "config-leak"),
    "cudagraph_tls": (["thread-bug"], "cudagraph-tls"),
    "incident_grep": (["inconclusive"] * 3, None),
    "interleaved_flex_three_threads": (["thread-bug"] * 3, "compile-vs-call"),
    "limit_unseen_in_worker": (["inconclusive"], "config-lost"),
    "lookalike_jit_trace": (["not-a-race"], None),
    "lookalike_limit_really_hit": (["inconclusive"], "config-lost"),
    "lookalike_symbolic_trace": (["not-a-race"], None),
    "lookalike_user_error_three_threads": (["unknown"] * 3, None),
    "overlapping_make_fx": (["thread-bug"] * 2, "trace-vs-trace"),
    "rng_rewound_by_compile": ([], None),
    "trace_beside_inference": (["thread-bug"], "trace-vs-module"),
    "triton_autotune_cold": (["thread-bug"], "triton-autotuner"),
}
BAR = " 42%|████▏     | 42/100 [00:04<00:05,  9.87it/s, loss=0.31]"


def sample(name):
    return (LOGS / f"{name}.log").read_text().lstrip("\0")


def each_line(change):
    return lambda text: "".join(f"{change(n, line)}\n" for n, line in enumerate(text.splitlines(), 1))


def coloured(_, line):
    line = re.sub(
        r'(".*")(, line )(\d+)(,? in )(.*)', "\x1b[35m\\1\x1b[0m\\2\x1b[35m\\3\x1b[0m\\4\x1b[35m\\5", line
    )
    return re.sub(r"^([\w.]+Error)", "\x1b[1;35m\\1\x1b[0m", line) + "\x1b[0m"


def as_notebook(text, frame="File {path}:{line}, in Owner.{function}(*args, **kwargs)"):
    if "Traceback" not in text:
        return text
    text = re.sub(
        r'(?m)^  File "(.*)", line (\d+), in (.*)\n(?:    (.*)\n)?(?: +[~^]+\n)?',
        lambda m: (
            frame.format(path=m[1], line=m[2], function=m[3])
            + f"\n    {int(m[2]) - 1} try:\n--> {m[2]}     {m[4] or ''}\n    {int(m[2]) + 1} finally:\n\n"
        ),
        text,
    )
    return text.replace(
        "Traceback (most recent call last):", f"{'-' * 75}\nSomeError     Traceback (most recent call last)"
    )


TEXT_FORMS = {
    "clean": lambda text: text,
    "rank": each_line(lambda n, line: f"[rank3]: {line}"),
    "srun": each_line(lambda n, line: f" 0: {line}"),
    "timestamp": each_line(lambda n, line: f"2026-03-01T10:{n // 60:02}:{n % 60:02}.{n * 37 % 1000}Z {line}"),
    "syslog": each_line(lambda n, line: f"Mar  1 10:00:{n % 60:02} gpu-7 python[812]: {line}"),
    "level": each_line(lambda n, line: f"{('INFO', 'ERROR', 'WARNING')[n % 3]} | train.py:{n} - {line}"),
    "grep -n": each_line(lambda n, line: f"{n}{':' if 'File' in line else '-'}{line}"),
    "grep -rn": each_line(lambda n, line: f"logs/run 1.log:{n}:{line}"),
    "cat -n": each_line(lambda n, line: f"{n:6}\t{line}"),
    "ray": each_line(lambda n, line: f"\x1b[36m(Trainer pid=4242, ip=10.0.0.1)\x1b[0m {line}"),
    "ray, repeated": each_line(lambda n, line: f"(Trainer pid=42) {line} [repeated 2x across cluster]"),
    "quoted": each_line(lambda n, line: f"> {line}"),
    "indented": each_line(lambda n, line: f"    {line}"),
    "unindented": each_line(lambda n, line: line.strip()),
    "double-spaced": each_line(lambda n, line: f"{line}  \n"),
    "json lines": each_line(lambda n, line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "json field": lambda text: json.dumps({"level": "error", "exc_info": text}) + "\n",
    "syslog, one message": lambda text: (
        "Mar  1 10:00:00 gpu-7 python[812]: " + text.replace("\n", "#012") + "\n"
    ),
    "colour": each_line(coloured),
    "bar redrawn": each_line(lambda n, line: f"\r{BAR}\r{BAR}\r\x1b[K{line}"),
    "bar glued": each_line(lambda n, line: f"\r{BAR}{line}" if n % 3 != 1 else line),
    "chatter": each_line(
        lambda n, line: f"{line}\nEpoch: {n}\nstep {n} hit a ConnectionError: retrying\nDone"
    ),
    "notebook": as_notebook,
    "old notebook": lambda text: as_notebook(text, "{path} in {function}(*args, **kwargs)"),
    "windows paths": lambda text: re.sub(r'"/[^"]*"', lambda m: '"C:' + m[0][1:].replace("/", "\\"), text),
    "other line numbers": lambda text: re.sub(r"line \d+", "line 1024", text),
    "no last newline": str.rstrip,
}


def as_csv(columns, cells=str.splitlines, **dialect):
    def export(text):
        writer = csv.DictWriter(table := io.StringIO(), columns, extrasaction="ignore", **dialect)
        writer.writeheader()
        for n, cell in enumerate(cells(text)):
            writer.writerow({"time": f"2026-03-01 10:00:{n % 60:02}", "message": cell, "host": "gpu-7"})
        return table.getvalue()

    return export


CSV_FORMS = {
    "message last": as_csv(["time", "host", "message"]),
    "message between": as_csv(["time", "message", "host"]),
    "message first, all quoted": as_csv(["message", "time"], quoting=csv.QUOTE_ALL),
    "semicolons": as_csv(["time", "message", "host"], delimiter=";"),
    "one cell": as_csv(["time", "message", "host"], lambda text: [text.rstrip()]),
}
BYTE_FORMS = {
    "utf-8": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "stray bytes": lambda text: b"\xff\x81" + text.encode().replace(b"\n", b"\xe9\n\xff"),
    "nul hole": lambda text: b"\0" * 300_000 + text.encode(),
}


def single_tracebacks():
    """Each sample's first traceback, where that is one thread's alone, with its verdict."""
    singles = {}
    for name, (verdicts, _) in EXPECTED.items():
        if first := re.match(
            r"(?:Exception in thread \S+( \S+)?:\n)?Traceback.*\n(?: .*\n)+.*\n", sample(name)
        ):
            singles[name] = (first[0], verdicts[0])
    del singles["dataparallel_triton"]  # its first traceback only announces the second
    victim = sample("interleaved_flex_three_threads").split("trainer-1:\n")[1]
    return {**singles, "victim": (f"Exception in thread trainer-1:\n{victim}", "thread-bug")}


def by_line(text):
    return text.splitlines(keepends=True)


def by_frame(text):
    return re.findall(r".*\n(?:    .*\n)*", text)


def interleave(streams, rng):
    """Merge lists of pieces in runs of random length, keeping each list's order."""
    streams, merged = [list(stream) for stream in streams], []
    while streams := [stream for stream in streams if stream]:
        stream, run = rng.choice(streams), rng.choice([1, 1, 2, 5, 20])
        merged += stream[:run]
        del stream[:run]
    return "".join(merged)
