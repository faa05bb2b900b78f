"""`fxlab check --as-is`, the rule for shared generators, and what the check says."""

import json
import re
import resource
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT, fxlab, release, run_python
from jobs import HEAD

from fxlab import FxlabError
from fxlab.results.privacy import scrub
from fxlab.tools.check.runs import check, open_record
from fxlab.tools.check.text import for_terminal
from fxlab.tools.watch.call_sites import FrameSummary, users_line

SCRIPTS = ROOT / "tests" / "tools" / "scripts"


def found_in(result):
    return {(finding["kind"], finding.get("generator")) for finding in result.findings}


@pytest.mark.parametrize(
    ("name", "verdict", "found", "advice"),
    [
        ("compiled_checkpoint_dropout", "needs-guard", {("checkpoint-mismatch", "cpu")}, "install()`"),
        ("seeded_trials", "needs-guard", {("seed-clash", "cpu")}, "install(own_rng=True)`"),
        ("same_seed_then_barrier", "needs-guard", {("seed-clash", "cpu")}, "install(own_rng=True)`"),
        ("seeds_numpy_too", "still-at-risk", {("seed-clash", "numpy")}, "numpy.random.default_rng"),
        ("precision_blocks_overlap", "still-at-risk", {("setting-left", None)}, "Set that setting once"),
        ("spectral_norm_beside_idle_thread", "nothing-found", set(), "covers only"),
    ],
)
def test_a_job_from_the_field(name, verdict, found, advice):
    (result,) = check(
        [str(SCRIPTS / f"{name}.py")], guarded_only=verdict != "needs-guard", own_rng="seed" in name
    )
    assert result.verdict == verdict, result.findings
    # The plain run may also meet the races of a compile.
    assert found <= found_in(result) if verdict == "needs-guard" else found == found_in(result)
    assert advice in result.advice[0]


@pytest.mark.parametrize(
    ("how", "status", "said"),
    [
        ("whole", 0, "Patches missing: none"),
        ("narrowed", 1, "missing: tracing_flag, module_calls"),
        ("forgotten", 1, "no guard"),
    ],
)
def test_as_is_sees_only_the_jobs_own_guard(how, status, said):
    done = fxlab("check", "--as-is", SCRIPTS / "guards_itself.py", how)
    assert (done.returncode, said in done.stdout) == (status, True), done.stdout
    assert ("install()`" in done.stdout, "plain run," in done.stdout) == (bool(status), False)


def test_a_copy_of_the_guard_in_another_package_is_seen_and_its_run_is_not_called_plain(script):
    text = (SCRIPTS / "guards_itself.py").read_text().replace("fxlab.guard", "theirs.fix")
    job = script(text.replace("install(", "install(strict=True, own_rng=True, "))
    shutil.copytree(ROOT / "fxlab" / "guard", job.parent / "theirs" / "fix")
    (result,) = check([str(job), "whole"])
    assert (result.verdict, [*result.runs]) == ("nothing-found", ["as-is", "guarded"])
    assert "installed `theirs.fix`. Options: own_rng." in for_terminal(result)


EVALUATES = """
def evaluate():
    with torch.random.fork_rng():
        torch.rand(1)
beside(lambda: torch.rand(1), evaluate)
"""
SPECTRAL_NORM_AND_DROPOUT = """
block = nn.Sequential(nn.utils.spectral_norm(nn.Linear(32, 32)), nn.Dropout(), nn.Tanh())
beside(int, lambda: checkpoint(block, torch.randn(4, 32), use_reentrant=False).sum().backward())
"""
SAVES_THEN_RESTORES = """
import numpy
saved, drawn = threading.Event(), threading.Event()
def evaluate():
    state = {save}()
    saved.set(), drawn.wait(60), {restore}(state)
def draw():  # once, and it has ended before the restore
    time.sleep(0.3), {draw}(), saved.wait(60), drawn.set()
together(draw, evaluate)
"""
PYTHONS = {"save": "random.getstate", "restore": "random.setstate", "draw": "random.random"}
NUMPYS = {"save": "numpy.random.get_state", "restore": "numpy.random.set_state", "draw": "numpy.random.rand"}
SEEDS_UNDER_A_LOCK = """
lock = threading.Lock()
def request():
    with lock:
        random.seed(1), random.random()
together(request, request)
"""


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (EVALUATES, {("draws-rewound", "cpu")}),
        ("beside(random.random, lambda: random.seed(1))", {("seed-clash", "python")}),
        (SAVES_THEN_RESTORES.format(**PYTHONS), {("draws-rewound", "python")}),
        (SAVES_THEN_RESTORES.format(**NUMPYS), {("draws-rewound", "numpy")}),
        (SPECTRAL_NORM_AND_DROPOUT, set()),
        (SEEDS_UNDER_A_LOCK, set()),
    ],
    ids=[
        "fork_rng",
        "python's seed",
        "python's restore",
        "numpy's restore",
        "state of its own",
        "under a lock",
    ],
)
def test_any_write_to_a_shared_generator(script, text, found):
    (result,) = check([str(script(HEAD + text))], as_is=True)
    assert found_in(result) == found


def test_a_seed_clash_never_names_a_thread_that_did_not_draw(script):
    job = """
done = threading.Event()
def spin():
    while not done.is_set():
        pass
threading.Thread(target=spin, name="busy").start()
beside(random.random, lambda: random.seed(1)), done.set()
"""
    (result,) = check([str(script(HEAD + job))], as_is=True)
    assert [(found["kind"], found["other"]) for found in result.findings] == [("seed-clash", None)]


OVERLAPPING_BLOCKS = """
first_in, second_in, first_out = (threading.Event() for _ in range(3))
def block(owner, name, before, entered, leave):
    before and before.wait(60)
    found = getattr(owner, name)
    setattr(owner, name, not default), entered.set(), leave.wait(60), setattr(owner, name, found)
    first_out.set()
for owner, name in ((torch.backends.mkldnn, "enabled"), (torch.backends.cudnn, "benchmark")):
    default = getattr(owner, name)
    first = lambda: block(owner, name, None, first_in, second_in)
    together(first, lambda: block(owner, name, first_in, second_in, first_out))
    first_in.clear(), second_in.clear(), first_out.clear()
"""


def test_a_switch_that_is_set_through_a_property_is_heard(script):
    (result,) = check([str(script(HEAD + OVERLAPPING_BLOCKS))], as_is=True)
    assert [found["what"].split()[2] for found in result.findings] == ["mkldnn_enabled", "cudnn_benchmark"]


def test_cudnn_flags_that_overlap_are_found():
    (result,) = check([str(SCRIPTS / "cudnn_flags_overlap.py")], guarded_only=True)
    assert (result.verdict, found_in(result)) == ("still-at-risk", {("setting-left", None)})
    assert all(name in for_terminal(result) for name in ("cudnn_deterministic", "cudnn_allow_tf32"))


def test_a_job_that_cannot_run_twice_is_not_blamed_on_threads(tmp_path):
    (result,) = check([str(SCRIPTS / "cannot_run_twice.py")], folder=tmp_path)
    assert (result.verdict, result.findings) == ("fails-anyway", [])
    assert (
        result.detail.startswith("Only the run with fxlab's guard failed")
        and "FileExistsError" in result.detail
    )


def test_following_the_advice_passes_the_gate_and_says_that_the_clash_is_gone(script):
    job = "import torch\n{}\n" + re.sub("fast = .*", "", HEAD)
    job += "together(*[lambda: (torch.manual_seed(0), torch.rand(1))] * 2)"
    (before,) = check([str(script(job.format("")))], as_is=True)
    (line,) = re.findall(r"`(import .*?)`", " ".join(before.advice))
    (after,) = check([str(script(job.format(line)))], as_is=True)
    assert (before.verdict, after.verdict) == ("at-risk", "nothing-found")
    assert "other libraries" in after.detail and "new input" not in str(after.advice)


def test_a_clash_stays_under_the_default_guard_and_own_rng_clears_it(script):
    writes = "torch.manual_seed(0), torch.set_rng_state(torch.get_rng_state())"
    job = [str(script(re.sub("fast = .*", "", HEAD) + f"beside(lambda: torch.rand(1), lambda: ({writes}))"))]
    (default,), (own,) = (check(job, guarded_only=True, own_rng=own_rng) for own_rng in (False, True))
    assert (default.verdict, own.verdict) == ("still-at-risk", "nothing-found")
    assert found_in(default) == {("seed-clash", "cpu"), ("draws-rewound", "cpu")}
    assert "install(own_rng=True)" in default.advice[0]


# CPU generators stand in for two GPUs, and the other thread draws from the second.
ON_STAND_IN_GPUS = """
gpus = torch.cuda.default_generators = torch.Generator(), torch.Generator()
torch.cuda.is_initialized, torch.cuda.current_device = lambda: True, lambda: 0
torch.cuda.random.device_count = lambda: 2
beside(lambda: torch.rand(1, generator=gpus[1]), lambda: torch.cuda.manual_seed_all(0))
"""


def test_a_seed_reaches_every_gpu(script):
    (result,) = check([str(script(HEAD + ON_STAND_IN_GPUS))], as_is=True)
    assert found_in(result) == {("seed-clash", "cuda")}, result.detail


def test_a_launch_script_that_loses_the_guard_is_named_first(script, tmp_path):
    script("import torch", "job.py")
    script(f"export PYTHONPATH=$PWD\n{sys.executable} job.py\n", "run.sh")
    assert "none of the job's Pythons had the guard" in fxlab("exec", "run.sh", cwd=tmp_path).stderr
    (result,) = check(["run.sh"], folder=tmp_path, guarded_only=True)
    assert (result.verdict, result.detail[:25]) == ("no-overlap", "None of the job's Pythons")
    assert "PYTHONPATH=$PWD:$PYTHONPATH" in result.advice[0]


def test_a_python_that_is_too_old_says_so_and_rules_out_an_all_clear(script, tmp_path):
    """A stand-in: this Python says that it is 3.10 while our sitecustomize runs."""
    script("import sys\nif 'old.py' in sys.argv: sys.version_info = (3, 10)", "sitecustomize.py")
    script("pass", "old.py")
    job = script("import subprocess, sys, torch; subprocess.run([sys.executable, 'old.py'])")
    done = fxlab("exec", "--record", "r.json", job, cwd=tmp_path, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    assert "older than Python 3.11, so it runs without the guard" in done.stderr
    assert open_record(tmp_path / "r.json")[0].verdict == "watched: invalid"


def test_a_worker_that_does_not_see_the_main_threads_config_is_told_so(each_torch, script):
    job = script("""
        import threading, torch
        config = torch._dynamo.config
        config.capture_scalar_outputs, config.recompile_limit = True, 9
        def work():
            config.recompile_limit = 20
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
        with config.patch(verbose=True):
            (worker := threading.Thread(target=work)).start(), worker.join(120)
    """)
    (result,) = check([str(job)], guarded_only=True, python=each_torch.python)
    differs = release(each_torch) != "2.11"
    assert [found["what"].rpartition(".")[2] for found in result.findings] == [
        "capture_scalar_outputs"
    ] * differs
    assert ("inside each worker" in result.advice[0]) == differs


def test_failures_are_counted_by_thread_and_a_huge_message_is_cut(script):
    job = script("""
        import torch
        from concurrent.futures import ThreadPoolExecutor
        def fail(size):
            raise ValueError("x" * size)
        for name, sizes in (("a", [1] * 120), ("b", [1, 1, 70 << 20])):
            with ThreadPoolExecutor(1, name) as pool:
                [pool.submit(fail, size) for size in sizes]
    """)
    (result,) = check([str(job)], as_is=True)
    text = for_terminal(result)
    assert "(122 times: 120 on a_0, 2 on b_0)" in text and "characters cut ...]" in text
    assert len(json.dumps(result)) < 1e6


def test_inductors_own_traces_stay_out_of_the_timeline(script):
    (result,) = check(
        [str(script("import torch\ntorch.compile(lambda x: x @ x)(torch.ones(2, 2))"))], as_is=True
    )
    assert 2 <= len(result.runs["as-is"]["timeline"]) <= 8


@pytest.mark.fast
def test_no_line_of_fxlabs_is_given_as_the_users(tmp_path):
    shutil.copytree(ROOT / "fxlab" / "guard", tmp_path / "fix")
    files = [
        "/app/train.py",
        ROOT / "fxlab/results/stacks.py",
        "/link/fxlab/paths.py",
        tmp_path / "fix/services/waits.py",
    ]
    stack = [FrameSummary(str(file), 3, "f") for file in files]
    assert users_line(stack) == "/app/train.py:3: "


@pytest.mark.fast
def test_folder_names_under_the_home_directory_are_not_shared():
    home = Path.home()
    text = f'File "{home}/Big Client/v1.2/train.py", in {home}/acme/run.py:3: -o {home}/acme/secret done'
    assert scrub(text, every_path=True) == 'File "…/train.py", in …/run.py:3: -o … done'


@pytest.mark.fast
@pytest.mark.parametrize("kind", ["watch", "check"])
@pytest.mark.parametrize("result", [{}, {"timeline": 3, "failures": [1], "findings": [1], "verdict": ""}])
def test_a_malformed_record_gets_a_clear_error(tmp_path, kind, result):
    (tmp_path / "r.json").write_text(
        json.dumps({"format": 1, "kind": kind, "environment": {}, "results": [result]})
    )
    with pytest.raises(FxlabError, match="is damaged"):
        open_record(tmp_path / "r.json")


def test_a_file_that_does_not_fit_in_memory_gets_a_clear_error(tmp_path):
    (tmp_path / "r.json").write_text(
        '{"format": 1, "environment": {}, "results": [' + "{}," * 8_000_000 + "{}]}"
    )
    done = run_python(
        sys.executable,
        *("-c", "import fxlab; fxlab.load('r.json')"),
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
    )
    assert done.stderr.splitlines()[-1].endswith("FxlabError: there is not enough memory to read r.json")


SETS_EVERY_SEED = """
import numpy, fxlab.guard
fxlab.guard.install(own_rng=True)
both = threading.Barrier(2, timeout=60)
def trial():
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        both.wait(), seed(0)
    both.wait(), torch.rand(1), {}
together(trial, trial)
"""


@pytest.mark.parametrize(("draw", "found"), [("", set()), ("numpy.random.rand()", {("seed-clash", "numpy")})])
def test_seeds_clash_only_in_a_generator_that_the_job_draws_from(script, draw, found):
    (result,) = check([str(script(HEAD + SETS_EVERY_SEED.format(draw)))], as_is=True)
    assert found_in(result) == found


def test_a_seed_through_the_generators_own_method_is_seen(script):
    job = script(HEAD + "beside(lambda: torch.rand(1), lambda: torch.default_generator.manual_seed(0))")
    (result,) = check([str(job)], own_rng=True)  # with that option the seed misses the thread that set it
    assert [(found["run"], found["kind"]) for found in result.findings] == [
        ("plain", "seed-clash"),
        ("guarded", "seed-clash"),
    ]


def test_a_stance_and_the_conv_and_rnn_precisions_are_settings_too(each_torch):
    (result,) = check([str(SCRIPTS / "settings_that_overlap.py")], as_is=True, python=each_torch.python)
    left = [found["what"].partition(" back")[0].split()[-1] for found in result.findings]
    assert (found_in(result), left) == ({("setting-left", None)}, ["stance", "conv", "rnn"])
    assert result.errors == []


def test_a_block_around_the_workers_whole_lives_is_meant_for_their_compiles(script):
    job = script(HEAD + "with sdpa_kernel(SDPBackend.MATH):\n    together(lambda: fast(torch.ones(2)))")
    assert check([str(job)], as_is=True)[0].findings == []
