"""Verdicts beyond the samples, bad files, limits, views and the command."""

import ast
import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys
import textwrap
import tracemalloc
import zipfile

import pytest
from conftest import ROOT
from log_forms import LOGS, sample, single_tracebacks

from fxlab.tools.triage import command, reader, tracebacks, triage

pytestmark = pytest.mark.fast

VICTIM = single_tracebacks()["victim"][0]
FX_ERROR = VICTIM.splitlines()[-1]
TRACE = ("/env/torch/fx/_symbolic_trace.py", "trace")
CHECK = ("/env/torch/_dynamo/eval_frame.py", "compile_wrapper")
MAIN = ("/app/train.py", "<module>")
THREAD = ("/lib/threading.py", "_bootstrap_inner")
POOL = ("/lib/concurrent/futures/thread.py", "run")
WORK = ("/app/train.py", "work")
FORWARD = ("/app/model.py", "forward")
DECORATOR = ("/lib/contextlib.py", "inner")
PATCH = ("/env/torch/utils/_config_module.py", "__enter__")
PATH_OF_MODULE = ("/env/torch/fx/_symbolic_trace.py", "path_of_module")
PATCH_ERROR = "AssertionError: prior should be empty when entering ConfigPatch"
MODULE_ERROR = "NameError: module is not installed as a submodule"
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"


def printed(exception, *frames):
    lines = "".join(f'  File "{path}", line 7, in {function}\n    work()\n' for path, function in frames)
    return f"Traceback (most recent call last):\n{lines}{exception}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="run.log"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return triage(path)

    return read


CASES = {
    "caught and logged by a worker": (printed(FX_ERROR, WORK, CHECK), "thread-bug"),
    "caught inside a model": (printed(FX_ERROR, FORWARD, CHECK), "inconclusive"),
    "filtered down to torch's frames": (printed(FX_ERROR, CHECK), "inconclusive"),
    "message alone": (f"worker died: {FX_ERROR}\n", "inconclusive"),
    "wrapped by a worker": (
        printed(FX_ERROR, WORK, CHECK) + CAUSED + printed("ValueError: step failed", THREAD, WORK),
        "thread-bug",
    ),
    "wrapped under this thread's trace": (
        printed(FX_ERROR, WORK, CHECK) + CAUSED + printed("ValueError: step failed", MAIN, TRACE, WORK),
        "not-a-race",
    ),
    "chain cut before the callers": (printed(FX_ERROR, WORK, CHECK) + CAUSED, "inconclusive"),
    "chain cut after the cause": (CAUSED + printed("ValueError: step failed", MAIN), "inconclusive"),
    "wrapped by a backend": (
        printed(f"torch._dynamo.exc.BackendCompilerFailed: backend='x' raised:\n{FX_ERROR}", THREAD, CHECK),
        "thread-bug",
    ),
    "pool worker of a tracing thread": (printed(FX_ERROR, MAIN, TRACE, POOL, WORK, CHECK), "thread-bug"),
    "tracing pool worker": (printed(FX_ERROR, MAIN, POOL, TRACE, WORK, CHECK), "not-a-race"),
    "the user's own trace function": (printed(FX_ERROR, THREAD, ("/app/a.py", "trace"), CHECK), "thread-bug"),
    "folded frames": (
        printed(FX_ERROR, MAIN, CHECK).replace("work()\n", "work()\n3 frames\n", 1),
        "inconclusive",
    ),
    "unregistered module": (printed(MODULE_ERROR, MAIN, TRACE, PATH_OF_MODULE), "not-a-race"),
    "unregistered module in a thread": (printed(MODULE_ERROR, THREAD, TRACE, PATH_OF_MODULE), "inconclusive"),
    "recursive patch": (printed(PATCH_ERROR, MAIN, DECORATOR, WORK, DECORATOR, PATCH), "not-a-race"),
    "patch entered by with": (printed(PATCH_ERROR, MAIN, PATCH), "inconclusive"),
    "the user's KeyError": (printed("KeyError: 'custom'", THREAD, WORK), "unknown"),
    "the user's assertion": (printed("AssertionError", THREAD, WORK), "unknown"),
    "error passing through the autotuner": (
        printed(
            "TypeError: 'NoneType' object is not a mapping", ("/triton/runtime/autotuner.py", "run"), WORK
        ),
        "unknown",
    ),
    "the user's own class": (printed("Boom: no", MAIN).replace("work()", 'raise Boom("no")'), "unknown"),
    "another segfault": (
        "Fatal Python error: Segmentation fault\n\nCurrent thread 0x7f (most recent call first):\n"
        '  File "a.py", line 1 in f\n'
        '  File "/env/torch/_subclasses/fake_tensor.py", line 1446 in __enter__\n',
        "unknown",
    ),
    "timeout dump": (
        'Timeout (0:00:10)!\nThread 0x7f (most recent call first):\n  File "a", line 1 in f\n',
        "unknown",
    ),
    "silent drop to eager": (sample("limit_unseen_in_worker").partition("Traceback")[0], "inconclusive"),
}


@pytest.mark.parametrize("case", CASES)
def test_frames_and_message_decide_together(read, case):
    text, verdict = CASES[case]
    assert [finding.verdict for finding in read(text)] == [verdict]


@pytest.mark.parametrize(
    "endings",
    [
        "RuntimeErrorRuntimeError: : {0}{0}\n\n",
        "RuntimeError\nRuntimeError: {0}\n: {0}\n",
        "RuntimeError:     raise RuntimeError(\nRuntimeError: {0}\n{0}\n",
        "RuntimeError: \n{0}    ^^^^\n^^RuntimeError: {0}\n",
    ],
)
def test_a_type_torn_from_its_message(read, endings):
    frames = VICTIM.removesuffix(FX_ERROR + "\n")
    result = read(frames * 2 + endings.format(FX_ERROR.removeprefix("RuntimeError: ")))
    assert [finding.verdict for finding in result] == ["thread-bug"] * 2


def test_a_thread_name_torn_off_by_source_code(read):
    body = VICTIM.partition("\n")[2]
    result = read(f"{VICTIM}Exception in thread     self.run()\n    ^^^^trainer-2    self.run()\n:\n{body}")
    assert [finding.thread for finding in result] == ["trainer-1", "trainer-2"]


def test_torn_thread_names_are_parted_and_repeats_counted():
    result = triage(LOGS / "interleaved_flex_three_threads.log")
    assert sorted(finding.thread for finding in result) == ["trainer-0", "trainer-1", "trainer-2"]
    assert [finding.line for finding in result] == [15, 24, 36]
    assert "thread-bug, 3 times" in str(result)
    assert str(result).count(FX_ERROR) == 1


def test_the_incidents_grep_is_no_evidence():
    result = triage(LOGS / "incident_grep.log")
    assert [finding.verdict for finding in result] == ["inconclusive"] * 3
    assert "line 1024 is the ordinary call" in result[0].reason


def test_an_after_effect_advises_a_restart():
    later = triage(LOGS / "overlapping_make_fx.log")[1]
    assert later.thread == "MainThread"
    assert "after-effect" in later.reason
    assert "Restart" in later.advice


def test_a_quiet_log_is_not_declared_free_of_races():
    text = str(triage(LOGS / "rng_rewound_by_compile.log"))
    assert "cannot rule one out" in text and "-X faulthandler" in text
    assert "no race" not in text.lower()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (random.Random(0).randbytes(5000), "binary"),
        (b"\0" * 5000, "empty"),
        (lzma.compress(VICTIM.encode()), "needs its suffix"),
    ],
    ids=["missing", "empty", "random", "zeros", "xz with no suffix"],
)
def test_a_bad_file_is_named_and_the_rest_are_read(tmp_path, capsys, content, cause):
    bad = tmp_path / "a.log"
    if content is not None:
        bad.write_bytes(content)
    assert command.run([str(bad), str(LOGS / "cudagraph_tls.log")], "text") == 2
    out, err = capsys.readouterr()
    assert cause in err.removeprefix(f"fxlab triage: {bad}: ").replace(str(bad), "")
    assert "cudagraph-tls" in out
    assert str(bad) not in out


def zipped(*texts):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, text in enumerate(texts):
            archive.writestr(f"{number}.log", text)
    return packed.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("suffix", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", zipped)]
)
def test_a_packed_log_is_read_and_a_damaged_one_is_named(read, suffix, pack, encoding):
    result = read(pack(VICTIM.encode(encoding)), f"a.log.{suffix}")
    assert ([found.verdict for found in result], result.problems) == (["thread-bug"], [])
    assert read(pack(VICTIM.encode(encoding))[:60], f"a.log.{suffix}").unread


def test_a_zip_of_several_logs_is_not_judged_by_its_first(read):
    assert "exactly one file" in read(zipped("all is well", VICTIM), "logs.zip").problems[0]


@pytest.mark.parametrize("name", ["run[1]*.log", "memory://run.log", "zip::run.log", "~"])
def test_a_path_is_no_url_and_no_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(VICTIM)
    assert [found.verdict for found in triage(name)] == ["thread-bug"]


def test_only_a_log_that_was_read_and_is_clean_is_false(read, tmp_path):
    assert [bool(each) for each in (triage(tmp_path / "missing.log"), read(VICTIM), read("ok\n"))] == [
        True,
        True,
        False,
    ]


def test_a_broken_capture_is_a_thread_bug_only_if_two_threads_show_it(read):
    text = sample("capture_breaks_other_thread")
    assert all('capture_error_mode="thread_local"' in found.advice for found in read(text))
    refused, ended = text.split("Exception in thread camera-1:\n")
    assert [found.verdict for log in (refused, ended) for found in read(log)] == ["inconclusive"] * 2
    own = f"{refused}\nDuring handling of the above exception, another exception occurred:\n\n{ended}"
    assert [found.verdict for found in read(own)] == ["not-a-race"]


def test_a_directory_is_named(tmp_path):
    assert triage(tmp_path).problems == [f"{tmp_path}: Is a directory"]


def test_a_cut_gzip_keeps_what_came_before(read):
    result = read(gzip.compress((VICTIM + random.Random(0).randbytes(9000).hex()).encode())[:-3000], "a.gz")
    assert [finding.verdict for finding in result] == ["thread-bug"]
    assert "ended before" in result.problems[0]


@pytest.mark.parametrize("logs", [(), (["a.log"],)])
def test_wrong_arguments_are_explained(logs):
    with pytest.raises(TypeError, match="log"):
        triage(*logs)


def test_a_flood_of_errors_does_not_hide_a_later_race(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_FINDINGS_PER_VERDICT", 5)
    result = read(printed("ValueError: no", MAIN) * 20 + VICTIM)
    assert [finding.verdict for finding in result] == ["unknown"] * 5 + ["thread-bug"]
    assert "first 5 of 20 unknown" in result.problems[0]
    assert not result.unread


def test_an_endless_traceback_hits_a_limit_and_is_not_misjudged(read, monkeypatch):
    monkeypatch.setattr(tracebacks, "MAX_TANGLED_FRAMES", 50)
    result = read(printed(FX_ERROR, MAIN, TRACE, *[(f"/app/{n}.py", "f") for n in range(80)], CHECK))
    assert {finding.verdict for finding in result} == {"inconclusive"}
    assert "frames overlap" in result.problems[0]


def test_an_endless_line_hits_a_limit_in_little_memory(tmp_path):
    path = tmp_path / "long.log"
    path.write_text("x" * 10**7 + " Error " + "x" * 10**7 + VICTIM)
    triage(LOGS / "cudagraph_tls.log")  # so that imports are not counted
    tracemalloc.start()
    result = triage(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [(finding.verdict, finding.thread) for finding in result] == [("thread-bug", "trainer-1")]
    assert "lines over 65536 characters" in result.problems[0]
    assert peak < 5 * 10**6


def test_log_text_stays_text(read):
    result = read(
        "Exception in thread =1+1:\n" + printed("ValueError: <script>\x9b2J\u202e\x1b]0;hi\x07", MAIN)
    )
    assert "<script>\\x9b2J\\u202e\n" in str(result)
    assert "&lt;script&gt;" in result._repr_html_()
    assert "<script" not in result._repr_html_()
    assert next(csv.DictReader(io.StringIO(result.to_csv())))["thread"] == "'=1+1"


def test_json_and_csv_hold_each_failure(capsys):
    log = str(LOGS / "lookalike_user_error_three_threads.log")
    assert command.run([log], "json") == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["format"], document["kind"], document["problems"]) == (1, "triage", [])
    assert document["results"] == triage(log).records()
    assert {"file", "line", "thread", "verdict", "hazards", "evidence", "advice"} <= set(
        document["results"][0]
    )
    assert command.run([log], "csv") == 0
    assert [row["line"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == ["19", "38", "57"]


def test_standard_input_without_torch_or_pandas():
    program = (
        "import sys; from fxlab.tools.triage.command import run; status = run(['-'], 'json'); "
        "sys.exit(status or bool({'torch', 'pandas'} & set(sys.modules)))"
    )
    piped = VICTIM.encode("utf-16")
    done = subprocess.run([sys.executable, "-c", program], input=piped, capture_output=True, check=True)
    assert [(r["file"], r["verdict"]) for r in json.loads(done.stdout)["results"]] == [("-", "thread-bug")]


def test_real_ipython_tracebacks(read, tmp_path):
    program = """
import torch
from concurrent.futures import ThreadPoolExecutor
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
fast = torch.compile(lambda x: x + 1, backend="eager")
layer = torch.nn.ReLU()
elsewhere = lambda x: ThreadPoolExecutor().submit(layer, torch.ones(1)).result()
shell = InteractiveShell.instance(user_ns=dict(globals()), config=Config(HistoryManager={"enabled": False}))
shell.run_cell("torch.fx.symbolic_trace(lambda x: fast(x))")
shell.run_cell("torch.fx.symbolic_trace(elsewhere)")
shell.run_cell("[][0]")
"""
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, env=environment)
    assert [(finding.verdict, finding.thread) for finding in read(done.stdout)] == [
        ("not-a-race", "MainThread"),
        ("thread-bug", "pool worker"),
        ("unknown", "MainThread"),
    ]


UNDER_PYTEST = """
    import threading, pytest, torch
    fast = torch.compile(lambda x: x + 1, backend="eager")
    def call():
        inside, leave = threading.Event(), threading.Event()
        traced = lambda x: [inside.set(), leave.wait(30)]
        threading.Thread(target=torch.fx.symbolic_trace, args=(traced,)).start()
        inside.wait(30)
        try:
            fast(torch.ones(1))
        finally:
            leave.set()
            [thread.join(30) for thread in threading.enumerate()[1:] if not thread.daemon]
    def test_race():
        call()
    def test_wrapped_by_the_test():
        try:
            call()
        except RuntimeError as error:
            raise ValueError("no answer") from error
    def test_mistake():
        torch.fx.symbolic_trace(lambda x: fast(x))
    def test_own():
        assert 1 == 2
"""


@pytest.mark.parametrize("layout", ["auto", "long", "short", "native"])
def test_pytests_layouts_get_the_clean_logs_verdicts(read, script, tmp_path, layout):
    command = [sys.executable, "-m", "pytest", f"--tb={layout}", "--color=yes", script(UNDER_PYTEST)]
    text = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300).stdout
    stamped = "".join(f"2026-01-02T03:04:05.6Z {line}\n" for line in text.splitlines())
    for log in (text, stamped):
        assert [found.verdict for found in read(log)] == ["thread-bug", "thread-bug", "not-a-race", "unknown"]


@pytest.mark.parametrize("width", [30, 41, 60, 80])
@pytest.mark.parametrize("form", ["{}", "│ {} │", "[rank0]: {}"])
def test_a_wrapped_message_is_still_known(read, width, form):
    cut = [FX_ERROR[start : start + width] for start in range(0, len(FX_ERROR), width)]
    for pieces in (cut, textwrap.wrap(FX_ERROR, width)):
        (found,) = read("".join(form.format(piece) + "\n" for piece in pieces))
        assert (found.verdict, "compile-vs-call" in found.hazards) == ("inconclusive", True)


def test_a_banner_that_looks_like_pytests_hides_nothing(read):
    assert [found.verdict for found in read(f"______ epoch 1 ______\nloss 0.3\n{VICTIM}")] == ["thread-bug"]


PY_SPY = """Process 7: python train.py
Python v3.11.7 (/usr/bin/python3.11)

Thread 7 (idle): "MainThread"
    join (threading.py:1119)
Thread 8 (active+gil): "drafter-1"
    step (torch/_dynamo/symbolic_convert.py:1334)
    {}
    run (threading.py:982)
"""


def test_the_stacks_of_a_hang_count_only_with_a_thread_in_a_compile_or_trace(read):
    for frame in ("_compile (torch/_dynamo/convert_frame.py:1)", "trace (torch/fx/_symbolic_trace.py:8)"):
        (found,) = read(PY_SPY.format(frame))
        assert (found.verdict, found.error, found.thread) == ("inconclusive", "hang", "drafter-1")
    assert len(read(PY_SPY.format("work (train.py:3)"))) == 0
    assert [found.error for found in read("Timeout (0:01:00)!\n" + sample("compile_during_import"))] == [
        "hang"
    ]


@pytest.mark.parametrize(
    ("path", "function", "hazard"),
    [
        ("triton/runtime/autotuner.py", "prune_configs", "triton-autotuner"),
        ("torch/_inductor/runtime/triton_heuristics.py", "autotune_to_one_config", "caching-autotuner"),
        ("torch/_inductor/cudagraph_trees.py", "get_container", "cudagraph-tls"),
        ("torch/utils/_config_module.py", "__enter__", "config-leak"),
    ],
)
def test_any_error_in_code_with_shared_state_names_its_hazard(read, path, function, hazard):
    (found,) = read(printed("AttributeError: new words", THREAD, (f"/env/{path}", function)))
    assert (found.verdict, found.hazards) == ("inconclusive", (hazard,))


def test_advice_fits_the_release_that_the_log_names(read):
    limit = sample("lookalike_limit_really_hit")
    old, new = (read(f"PyTorch version: 2.{minor}.0+cu128\n{limit}")[0] for minor in (11, 16))
    assert ("initializer" in old.advice, "initializer" in new.advice) == (False, True)
    assert all("duplicate-compile" in found.hazards and "guard" in found.advice for found in (old, new))
    graphs = sample("cudagraph_tls")
    assert ["2.13 and later" in read(f"torch=={v}\n{graphs}")[0].advice for v in ("2.12.1", "2.14.1")] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("worker_outlives_main", "oin"),
        ("limit_in_recompute", "inside the checkpointed block"),
        ("failed_checkpoint_kills_neighbour", "keep no reference"),
        ("triton_allocator_unseen", "in each thread"),
        ("checkpoint_picks_other_graph", "dynamic="),
    ],
)
def test_a_message_from_the_field_gets_its_own_advice(name, advice):
    (found,) = triage(LOGS / f"{name}.log")
    assert advice in found.advice


def test_a_task_group_tells_one_failure(read, script, tmp_path):
    (path := tmp_path / "torch" / "_dynamo").mkdir(parents=True)
    (path / "eval_frame.py").write_text(f"def compile_wrapper():\n    raise RuntimeError({FX_ERROR[14:]!r})")
    job = script("""
        import asyncio
        from torch._dynamo.eval_frame import compile_wrapper
        async def main():
            async with asyncio.TaskGroup() as group:
                group.create_task(asyncio.to_thread(compile_wrapper))
        asyncio.run(main())
    """)
    (path.parent / "__init__.py").touch()
    log = subprocess.run([sys.executable, job], capture_output=True, timeout=60).stderr
    assert b"ExceptionGroup" in log
    assert [found.verdict for found in read(log)] == ["thread-bug"]


def test_a_cause_that_the_log_has_stated_is_quoted(read):
    (recompute,) = triage(LOGS / "rank_checkpoint_num_threads.log")
    assert "3: - 0/0: GLOBAL_STATE changed: num_threads" in recompute.evidence
    text = (LOGS / "dynamo_switched_off.log").read_text()
    assert "Dynamo tracing is disabled" in read(text)[1].reason
    assert (
        read(text.replace("Dynamo tracing is disabled", "no tensor in the frame"))[1].verdict
        == "inconclusive"
    )
    assert read(text[text.rindex("Traceback") :] + text)[0].verdict == "thread-bug"  # a later cause is none


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        (
            "A different number of tensors was saved during the original forward and recomputation.",
            "inconclusive",
        ),
        ("trying to save more tensors during recomputation than during the original forward", "inconclusive"),
        (" An error happened while unpacking tensors; dumping logs of latest computation", "inconclusive"),
        ("Unpack is being triggered for a tensor that was already unpacked once.", "not-a-race"),
    ],
)
def test_every_wording_of_a_checkpoints_error(read, message, verdict):
    error = f"torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: {message}"
    (found,) = read(printed(error, MAIN, ("/env/torch/utils/checkpoint.py", "unpack_hook")))
    assert (found.verdict, "not in the log" in found.reason) == (verdict, False)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lookalike_optimizer_hits_limit", "tensor 'params[0]' size mismatch at index 1"),
        ("cache_dropped", "L['self'].history"),
        ("rank_checkpoint_num_threads", "GLOBAL_STATE changed: num_threads"),
    ],
)
def test_the_advice_starts_from_the_cause_that_the_log_prints(name, cause):
    (found,) = triage(LOGS / f"{name}.log")
    assert found.advice.startswith("Line ") and found.advice.index(cause) < found.advice.index("fxlab.guard")


def test_each_warning_of_the_limit_has_its_own_reason(read):
    warning = sample("lookalike_optimizer_hits_limit").partition("Traceback")[0]
    first, second = read(warning + warning.replace("params[0]", "weights"))
    assert "params[0]" in first.advice and "weights" in second.advice


@pytest.mark.parametrize(
    "quoted",
    [
        ' File "/app/a.py", line 3, in f\n    work()',
        '   File "/app/a.py", line 3, in f\n  File "/env/eval_frame.py", line 9, in compile_wrapper',
        '\n  File "/env/torch/_dynamo/eval_frame.py", line 9, in compile_wrapper\n    work()',
    ],
)
def test_an_error_whose_message_quotes_a_frame_is_read(read, quoted):
    (found,) = read(printed(f"ValueError: it was made at:{quoted}", THREAD, WORK))
    assert (found.verdict, found.error[:26]) == ("unknown", "ValueError: it was made at")


def test_an_error_whose_message_is_a_traceback_is_read(read):
    found = read(printed("ValueError: a worker failed: " + printed(FX_ERROR, THREAD, CHECK), MAIN))
    assert [each.verdict for each in found] == ["unknown", "thread-bug"]


@pytest.mark.parametrize(
    "banner", ["Fatal Python error: Bus error", "Windows fatal exception: stack overflow"]
)
@pytest.mark.parametrize("header", ["Current thread 0x7f", "Current thread 0x7f [trainer]", "Stack"])
def test_a_dump_is_read_under_each_of_faulthandlers_headers(read, banner, header):
    stack = f"""{header} (most recent call first):
  File "/env/torch/_subclasses/fake_tensor.py", line 1446 in __enter__
  File "/env/torch/_dynamo/convert_frame.py", line 1827 in _compile
"""
    (died,) = read(f"{banner}\n\n{stack}")
    assert (died.error, "fake_tensor.py" in died.evidence[-1]) == (banner, True)
    assert [found.verdict for found in read(f"Fatal Python error: Segmentation fault\n\n{stack}")] == [
        "thread-bug"
    ]
    assert [found.error for found in read(stack)] == ["hang"]


def test_an_error_that_is_logged_and_then_raised_is_one_finding_for_each_thread(read):
    logged, raised = printed(FX_ERROR, FORWARD, CHECK), printed(FX_ERROR, THREAD, FORWARD, CHECK)
    assert [found.verdict for found in read(logged * 2 + raised * 2)] == ["thread-bug"] * 2
    assert len(read(printed("KeyError: 1", WORK) + printed("KeyError: 2", THREAD, WORK))) == 2


def test_an_export_inside_this_threads_own_export_is_no_race(read):
    error = "AssertionError: ProxyTorchDispatchMode slot already occupied by <mode>"
    (found,) = read(printed(error, MAIN, TRACE, FORWARD, ("/env/torch/_ops.py", "_set_mode_pre_dispatch")))
    assert found.verdict == "not-a-race"


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_cut_through_a_character_makes_a_log_binary(read, shift, encoding):
    result = read(b"\0" * 9 + ("x" * shift + "█🔥" * 3000 + "\n" + VICTIM).encode(encoding))
    assert ([found.verdict for found in result], result.problems) == (["thread-bug"], [])


def test_a_log_that_was_truncated_while_written_has_the_verdict_of_its_text():
    assert [found.verdict for found in triage(LOGS / "truncated_while_written.log")] == ["thread-bug"]


def test_a_zip_of_a_folder_that_holds_one_log_is_that_log(tmp_path):
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.mkdir("logs")
        archive.writestr("__MACOSX/logs/._run.log", "a Mac adds this")
        archive.writestr("logs/run.log", VICTIM)
    assert [found.verdict for found in triage(tmp_path / "logs.zip")] == ["thread-bug"]


def guards_messages():
    """The start of each message in the guard's source that names the guard, and whether it is raised."""
    for path in sorted((ROOT / "fxlab" / "guard").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        raised = {part for node in nodes if isinstance(node, ast.Raise) for part in ast.walk(node)}
        for node in nodes:
            if isinstance(node, ast.Constant) and str(node.value).startswith("fxlab.guard: "):
                yield node.value, node in raised


def test_the_guards_errors_are_thread_bugs_and_its_warnings_are_no_failures(read):
    messages = dict(guards_messages())
    assert set(messages.values()) == {True, False}
    for text, is_raised in messages.items():
        log = (
            printed(f"RuntimeError: {text}", THREAD, WORK)
            if is_raised
            else f"{text}\nRuntimeWarning: {text}\n"
        )
        assert [found.verdict for found in read(log)] == ["thread-bug"] * is_raised, text
