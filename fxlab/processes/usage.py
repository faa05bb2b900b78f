"""What a process and its descendants use, from Linux's /proc."""

import contextlib
import glob
import os
import re
from pathlib import Path


def family(pid: int) -> dict[int, list[str]]:
    """The process `pid` and its descendants: by pid, the fields of `stat` that follow the name."""
    members, found = [pid], {}
    for member in members:
        with contextlib.suppress(OSError):  # it has just ended
            found[member] = Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()
        for listing in glob.glob(f"/proc/{member}/task/*/children"):
            with contextlib.suppress(OSError):
                members += map(int, Path(listing).read_text().split())
    return found


def started_with(variable: str) -> list[int]:
    """The processes that began with this NAME=value in their environment."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if variable.encode() in Path("/proc", name, "environ").read_bytes().split(b"\0"):
                found.append(int(name))
    return found


def cpu_seconds(pid: int) -> float:
    return sum(int(ticks) for fields in family(pid).values() for ticks in fields[11:15]) / os.sysconf(
        "SC_CLK_TCK"
    )


def memory_mb(pid: int, only_descendants: bool) -> float:
    """Proportional set size. A fork's share of its server's heap counts whole, as in a fresh interpreter."""
    kilobytes = 0
    for member in family(pid).keys() - {pid * only_descendants}:
        with contextlib.suppress(OSError, KeyError):
            sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{member}/smaps_rollup").read_text()))
            kilobytes += int(sizes["Pss"]) + (int(sizes["Anonymous"]) - int(sizes["Pss_Anon"])) * (
                member == pid
            )
    return kilobytes / 1024
