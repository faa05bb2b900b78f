"""A job under `exec` or `check` gets each signal once, and the time to act on it."""

import os
import signal
import subprocess
import sys

import pytest
from conftest import run_python

from fxlab.processes.jobs import wait_until

# It prints each signal that it gets, until SIGUSR2.
COUNTS = """
    import os, signal, sys
    numbers = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if "leaves" in sys.argv:
        os.setsid()
    print("ready", flush=True)
    while (number := signal.sigtimedwait(numbers, 60).si_signo) != signal.SIGUSR2:
        print(signal.Signals(number).name, flush=True)
    sys.exit(9)
"""


@pytest.mark.parametrize("group", ["stays", "leaves"])
def test_each_signal_reaches_the_command_once(script, group):
    command = [sys.executable, "-m", "fxlab", "exec", sys.executable, script(COUNTS), group]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        for send, name in [(os.killpg, "SIGTERM"), (os.kill, "SIGINT"), (os.killpg, "SIGHUP")]:
            send(process.pid, signal.Signals[name])
            assert process.stdout.readline() == f"{name}\n"
        process.send_signal(signal.SIGUSR2)  # exec passes signals on in order, so any copy comes before this
        assert (process.stdout.read(), process.wait(60)) == ("", 9)


def test_a_signal_that_comes_while_exec_starts_its_command_is_not_lost(script):
    launcher = script("""
        import signal, subprocess, sys
        from fxlab.cli import main

        class Signalled(subprocess.Popen):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                signal.raise_signal(signal.SIGTERM)

        subprocess.Popen = Signalled
        sys.exit(main(["exec", "sleep", "5"]))
    """)
    assert run_python(sys.executable, launcher).returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("before", [[], [sys.executable]], ids=["as a script", "as a command"])
def test_ctrl_c_on_check_lets_the_job_save(script, tmp_path, before):
    job = script("""
        import pathlib, time
        try:
            pathlib.Path("started").touch()
            time.sleep(600)
        finally:
            time.sleep(0.5)  # a second signal would cut this short
            pathlib.Path("saved").touch()
    """)
    process = subprocess.Popen([sys.executable, "-m", "fxlab", "check", *before, job], cwd=tmp_path)
    assert wait_until((tmp_path / "started").exists, 120)
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), (tmp_path / "saved").exists()) == (130, True)
