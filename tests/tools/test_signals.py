"""A job under `exec` or `check` gets each signal once, and the time to act on it."""

import os
import signal
import subprocess
import sys

import pytest
from conftest import fxlab, run_python

from fxlab.processes.jobs import wait_until
from fxlab.tools.check import runs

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


def test_every_signal_that_can_be_caught_is_passed_on(script):
    kept = "SIGKILL SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGCONT SIGCHLD"
    numbers = sorted(map(int, signal.valid_signals() - {signal.Signals[name] for name in kept.split()}))
    job = script(f"""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, {numbers})
        print("ready", flush=True)
        for _ in {numbers}:
            print(signal.sigtimedwait({numbers}, 30).si_signo, flush=True)
    """)

    def ignore_nothing():
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    command = [sys.executable, "-m", "fxlab", "exec", sys.executable, job]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=ignore_nothing) as process:
        assert process.stdout.readline() == "ready\n"
        for number in numbers:
            process.send_signal(number)
            assert process.stdout.readline() == f"{number}\n"
        assert process.wait(60) == 0


def test_a_signal_with_no_name_is_given_by_its_number(script):
    job = script("import os; os.kill(os.getpid(), 40)")
    assert fxlab("exec", sys.executable, job).returncode == 128 + 40
    assert "died on signal 40" in runs.check([str(job)], as_is=True)[0].detail
    parent = script(f"import subprocess; subprocess.run([{sys.executable!r}, {str(job)!r}])", "parent.py")
    assert "died on signal 40" in runs.check([str(parent)], as_is=True)[0].detail


@pytest.mark.parametrize("job", ["script.py", "launch.sh"])
def test_an_idle_job_gets_time_to_save_even_if_its_launcher_exits_at_once(script, tmp_path, monkeypatch, job):
    script("""
        import pathlib, signal, sys, time
        def save(*_):
            time.sleep(0.5)  # a kill would cut this short
            pathlib.Path("saved").touch()
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        pathlib.Path("started").touch()
        time.sleep(600)
    """)
    script(f"{sys.executable} script.py\necho done\n", "launch.sh")
    monkeypatch.setattr(runs, "IDLE_SECONDS", 2)
    # The job counts as idle only once it has its handler.
    busy = iter(range(0, 10**6, 10))
    started = (tmp_path / "started").exists
    monkeypatch.setattr(runs.usage, "cpu_seconds", lambda _: -10 if started() else next(busy))
    (result,) = runs.check([job], folder=tmp_path, as_is=True)
    assert ("nothing ran" in result.detail, (tmp_path / "saved").exists()) == (True, True)
