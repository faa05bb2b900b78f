"""Run a command as a child, so that each signal which is meant for the job reaches it exactly once.

A signal that is sent to us alone must be passed on. One that is sent to the process group, as by Ctrl-C,
`timeout` or a scheduler, has reached the command already. A signal does not say which kind it is. So we keep
a witness in the group: a second child, which holds its signals until we ask whether it has one too.
"""

import os
import queue
import signal
import subprocess
import sys
import time

from ...errors import file_errors
from ...processes.lifetime import die_with_parent, signal_name
from . import lost_pythons

# Two cannot be caught. Job control acts on the whole process group, and SIGCHLD is about our own children.
NOT_PASSED_ON = ("SIGKILL", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGCONT", "SIGCHLD")
IGNORED_BY_PYTHON = ("SIGPIPE", "SIGXFSZ")
DELIVERY_SECONDS = 0.1  # a scheduler signals a job's processes one after another
LOOK_SECONDS = 0.25  # importing torch takes longer, so no Python that does so is missed
WITNESS = """
import os, signal
while asked := os.read(0, 1):
    os.write(1, bytes([asked[0] in signal.sigpending() and signal.sigwait(asked)]))
"""


def run_command(command: list[str]) -> int:
    """Return the exit status of `command`, which is negative if a signal killed it."""
    heard: queue.SimpleQueue[int] = queue.SimpleQueue()
    numbers = list(filter(_is_passed_on, signal.valid_signals()))
    for number in [*numbers, signal.SIGCHLD]:
        signal.signal(number, lambda number, _: heard.put(number))
    with file_errors(f"cannot run {command[0]!r}"):
        child = subprocess.Popen(command, close_fds=False, preexec_fn=die_with_parent)
    # It starts second, so it cannot hold a signal that came too early for the command.
    witness = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", WITNESS],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, numbers),
    )
    with witness:
        while child.poll() is None:
            try:
                received = heard.get(timeout=LOOK_SECONDS)
            except queue.Empty:
                lost_pythons.look_below(child.pid)
                continue
            if received in numbers and not (
                _also_has(witness, received) and os.getpgid(child.pid) == os.getpgrp()
            ):
                child.send_signal(received)
    return child.returncode


def _is_passed_on(number: int) -> bool:
    """A signal that our caller ignores, as nohup does, stays ignored, and the command inherits that."""
    if signal.getsignal(number) is signal.SIG_IGN:
        return signal_name(number) in IGNORED_BY_PYTHON
    return signal_name(number) not in NOT_PASSED_ON


def _also_has(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin and witness.stdout
    time.sleep(DELIVERY_SECONDS)
    if witness.poll() is None:  # if someone has killed it, we pass every signal on
        witness.stdin.write(bytes([number]))
    return witness.stdout.read(1) == bytes([number])
