"""The table of known failures. Each is a message together with the frame that raises it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .line_patterns import Frame

Verdict = Literal["thread-bug", "not-a-race", "inconclusive", "unknown"]

GUARD = "Start the program with `import fxlab.guard; fxlab.guard.install()`, or run `fxlab exec train.py`."
WATCH = "To find the culprit thread, run `fxlab exec --watch --no-guard train.py`."
RESTART = "Restart the process: overlapping traces leave torch broken until it exits."
TRACE_THE_ORIGINAL = (
    "Trace the function as it was before `torch.compile` wrapped it, and export outside a trace."
)
WHOLE_LOG = "Run `fxlab triage` on the whole, unfiltered log."


@dataclass(frozen=True)
class Ruling:
    """What is said of a failure."""

    verdict: Verdict
    reason: str
    advice: str = f"{GUARD} {WATCH}"
    hazards: tuple[str, ...] = ()
    frames: Sequence[Frame] = ()  # those to quote, if not just the last


@dataclass(frozen=True, kw_only=True)
class Signature(Ruling):
    """A known failure: how to recognise it, and the usual ruling on it."""

    message: str  # a regular expression
    file: str = ""  # how the path of the raising frame ends, unless any may raise it
    functions: Sequence[str] = ()  # empty for any function in that file
    # Tells the raising frame from one that an error only passes through, where tracebacks are mixed.
    source: str = ""
    # Any program may raise it, so the message alone points at nothing.
    common: bool = False
    # Any other error may be the same race: if the raising "function" gives it, or anything in its "file".
    shared: str = ""
    fixed_in: int = 0  # 13 if upgrading to torch 2.13 fixes it
    # A log may print the cause near the failure. This finds it, and `given_cause` follows it in the advice.
    cause: str = ""
    given_cause: str = ""

    def raised_in(self, path: str, function: str) -> bool:
        return path.endswith(self.file) and (not self.functions or function in self.functions)


FX_CHECK = Signature(
    message=r"Detected that you are using FX to symbolically trace a dynamo-optimized function",
    file="/_dynamo/eval_frame.py",
    functions=("compile_wrapper", "_fn"),
    verdict="thread-bug",
    hazards=("compile-vs-call", "compile-vs-compile", "trace-vs-call"),
    reason=(
        "torch says FX is tracing, but this thread has no `trace` frame: another thread set the shared flag."
    ),
    fixed_in=14,
)
FOREIGN_MODULE = Signature(
    message=r"module is not installed as a submodule",
    file="/fx/_symbolic_trace.py",
    functions=("path_of_module",),
    shared="function",
    verdict="thread-bug",
    hazards=("trace-vs-module", "trace-vs-call"),
    reason=(
        "A tracer got this module call, but this thread has no `trace` frame: another patched `nn.Module`."
    ),
)
LOST_PATCHER = Signature(
    message=r"CURRENT_PATCHER (?:is None in finally block|was changed during a revert_all_patches)",
    file="/fx/_symbolic_trace.py",
    functions=("_new_patcher", "_maybe_revert_all_patches"),
    shared="function",
    verdict="thread-bug",
    hazards=("trace-vs-trace",),
    reason="The shared patcher changed under this trace: another thread's trace overlapped it.",
    advice=f"{RESTART} {GUARD}",
)
PATCH_REENTERED = Signature(
    message=r"prior should be empty when entering ConfigPatch",
    file="/utils/_config_module.py",
    functions=("__enter__",),
    shared="function",
    verdict="thread-bug",
    hazards=("config-leak",),
    reason="A function decorated with `config.patch` was entered while another thread was inside it.",
    fixed_in=12,
)
RECOMPILE_LIMIT = Signature(
    message=r"Dynamo recompile limit exceeded|FailOnRecompileLimitHit: |RecompileLimitExceeded: "
    r"|hit config\.\w{0,30}_limit",
    file="/_dynamo/exc.py",
    verdict="inconclusive",
    hazards=("config-lost", "duplicate-compile", "accumulated-limit"),
    reason="The recompile limit was hit. A limit raised on another thread, which this one does not see from "
    "torch 2.12 on, looks the same as a limit that is too low, or as one that threads used up by "
    "compiling the same graph.",
    advice=(
        "Was the limit raised on another thread? Then set the config inside each worker, such as in a pool's "
        f"`initializer`. Do threads call the same function? {GUARD} "
        'Otherwise, find the cause of the recompiles with TORCH_LOGS="recompiles".'
    ),
    cause=r"last reason: \S.*",
    given_cause="Start there: if that really varies from call to call, one thread alone would hit the limit. "
    "Keep it fixed, make it dynamic, or raise the limit. If it does not vary that much, look at the threads.",
)
LIMIT_WITH_SHARED_CONFIG = replace(
    RECOMPILE_LIMIT,
    hazards=RECOMPILE_LIMIT.hazards[1:],
    reason="The recompile limit was hit. It is too low, or threads used it up by compiling the same graph.",
    advice=RECOMPILE_LIMIT.advice.partition("`initializer`. ")[2],
)
LIMIT_IN_RECOMPUTE = replace(
    RECOMPILE_LIMIT,
    reason="The recompile limit was hit in a checkpoint's recompute. On a GPU that runs on autograd's own "
    "thread, which from torch 2.12 on does not see a limit that your code raised on another.",
    advice="Set `torch._dynamo.config.recompile_limit` inside the checkpointed block, before its compiled "
    'call. If the limit was never raised, find the cause of the recompiles with TORCH_LOGS="recompiles".',
)
BROKEN_CAPTURE = Signature(
    message=r"operation would make the legacy stream depend on a capturing"
    r"|operation not permitted when stream is capturing"
    r"|operation failed due to a previous error during capture",
    verdict="inconclusive",
    reason=(
        "A CUDA call broke a CUDA graph capture. By default a capture forbids some calls on every thread, so "
        "another thread's call looks the same as one that the captured code made."
    ),
    advice=(
        'Try `torch.cuda.graph(graph, capture_error_mode="thread_local")`, with the other threads on streams '
        "of their own; or finish every capture before those threads start. The guard does not cover this."
    ),
)
CAPTURE_MET_A_THREAD = "A CUDA graph capture met another thread's CUDA call, and both threads failed."
NO_FRAMES = Signature(
    message=r"fullgraph=True found no compiled frames\. Compilation was not attempted",
    file="/_dynamo/eval_frame.py",
    functions=("compile_wrapper",),
    verdict="thread-bug",
    hazards=("fullgraph-count",),
    reason="Torch 2.12 to 2.14 count compiled frames for the whole process, and another thread's call reset "
    "the count. (A function that dynamo was told to skip gives this message on every call.)",
    advice=GUARD,
    fixed_in=15,
    cause=r"- \S+ \(.*:\d+\): \S.*",
)
SKIPPED_FRAMES = Signature(
    message=r"fullgraph=True found no compiled frames\. Skipped frames",
    file="/_dynamo/eval_frame.py",
    functions=("compile_wrapper",),
    verdict="not-a-race",
    reason=(
        "Dynamo skipped this function, and says why under the message. Later calls raise without the reason."
    ),
    advice=(
        "Remove that cause, such as TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE, or drop `fullgraph=True`."
    ),
)
RECOMPUTE_DIFFERS = Signature(
    message=r"Recomputed values for the following tensors have different metadata"
    r"|A different number of tensors was saved during the original forward"
    r"|trying to save more tensors during recomputation|An error happened while unpacking tensors",
    file="/utils/checkpoint.py",
    verdict="inconclusive",
    hazards=("recompute-vs-compile",),
    reason="The recompute may have picked another graph than its forward, such as one that another thread "
    "had just compiled. A block that does not repeat itself exactly looks the same.",
    advice='TORCH_LOGS="recompiles" shows why there is another graph. If it is a new shape, compile '
    "checkpointed blocks with `dynamic=False`, or with `dynamic=True` from the start. "
    f"If threads share a block: {GUARD}",
    cause=r"- (?:\d+/\d+(?:_\d+)?): \S.*",
    given_cause="So a function was compiled again. Keep that the same in the forward and the backward pass.",
)
VALUE_CHANGED = Signature(  # any other error while dynamo builds one of its guards counts too
    message=(
        r"Guard failed on the same frame it was created|_dispatch_keys\(\): incompatible function arguments"
        r"|InternalTorchDynamoError: RuntimeError: \w+ (?:changed size|mutated) during iteration"
    ),
    verdict="inconclusive",
    hazards=("stale-graph",),
    reason=(
        "A value changed during a compile: what dynamo read at the end was not what it had traced. Another "
        "thread's change looks the same as one that the compile made itself, or as a bug in dynamo."
    ),
    advice=f"If another thread changes what the compiled code reads: {GUARD}",
    cause=r"(?<=\] )Name: .*[LG]\[.*|Guard fail reason: \S.*",
    given_cause="Start there: find what changes that value.",
)
SECOND_EXPORT = Signature(
    message=r"Mode slot already occupied by",
    file="/torch/_ops.py",
    functions=("_set_mode_pre_dispatch",),
    verdict="thread-bug",
    hazards=("trace-vs-trace",),
    reason="Another thread was inside `torch.export`, which keeps its state in globals.",
    advice=GUARD,
)
# With its own `trace` frame above, a thread may have brought these on itself.
NEED_A_TRACER = (FX_CHECK, FOREIGN_MODULE, SECOND_EXPORT)

SIGNATURES = (
    FX_CHECK,
    FOREIGN_MODULE,
    LOST_PATCHER,
    PATCH_REENTERED,
    RECOMPILE_LIMIT,
    Signature(
        message=r"Detected that you are using FX to torch\.jit\.trace a dynamo-optimized function",
        file="/_dynamo/eval_frame.py",
        functions=("compile_wrapper", "_fn"),
        verdict="not-a-race",
        reason=(
            "This thread called a compiled function inside `torch.jit.trace`, which threads do not share."
        ),
        advice=TRACE_THE_ORIGINAL,
    ),
    NO_FRAMES,
    SKIPPED_FRAMES,
    RECOMPUTE_DIFFERS,
    BROKEN_CAPTURE,
    VALUE_CHANGED,
    SECOND_EXPORT,
    replace(SECOND_EXPORT, message="_EXPORT_MODULE_HIERARCHY must not be", file="/_trace.py", functions=()),
    Signature(
        message=r"Index not registered in index_to_user_object_weakref",
        file="/graph_bytecode_inputs.py",
        verdict="thread-bug",
        hazards=("stream-vs-compile",),
        reason=(
            "Another thread's compile or call emptied the table in which a running graph finds its streams."
        ),
        advice=GUARD,
    ),
    Signature(
        message=r"accessing tensor output of CUDAGraphs that has been overwritten",
        verdict="inconclusive",
        hazards=("cudagraph-step",),
        reason="Probably no race: a CUDA graph's output was used after the graph had run again. But another "
        "thread's compiled call can also end this thread's step early.",
        advice="Clone that output before the next call. "
        f"If it fails only while other threads run graphs: {GUARD}",
    ),
    Signature(
        message=r"(?<=Error: )fxlab\.guard: ",
        verdict="thread-bug",
        reason="The guard met a race that it cannot make right, and raised rather than give a wrong result.",
        advice="Its message names the cause, and the way out.",
    ),
    Signature(
        message=r"is_initialized && !tls\.stack\.empty\(\) INTERNAL ASSERT FAILED",
        file="/autograd/graph.py",
        functions=("__exit__",),
        verdict="thread-bug",
        reason="A checkpoint failed earlier on another thread, which caught the error. The garbage "
        "collector freed that checkpoint on this thread, and so removed this thread's saved-tensor "
        "hooks.",
        advice="On the thread that catches a checkpoint's error, keep no reference to the error past its "
        "`except` block.",
        fixed_in=13,
    ),
    Signature(
        message=r"_CURRENT_DESERIALIZER is already set|Need access to current deserializer state",
        file="/_export/serde/serialize.py",
        shared="file",
        verdict="thread-bug",
        hazards=("load-vs-load",),
        reason="Another thread was inside `torch.export.load`, which keeps its state in a global.",
        advice=GUARD,
    ),
    Signature(
        message=(
            r"Global [\w ]*(?:default_dtype|deterministic_algorithms|allow_tf32)"
            r"[\w ]*state changed while dynamo"
            r"|GLOBAL_STATE changed: [\w ]*(?:default_dtype|deterministic_algorithms|allow_tf32)"
            r"|you have used mix of the legacy and new APIs"
        ),
        verdict="inconclusive",
        hazards=("setting-stuck",),
        reason=(
            "A process-wide setting changed during a compile, or is half set. Another thread's change looks "
            "the same as one that this thread made."
        ),
    ),
    Signature(
        message=r"We found a fake tensor in the exported program|Expected ProxyTorchDispatchMode, got",
        verdict="inconclusive",
        hazards=("print-vs-export",),
        reason=(
            "Part of the model ran outside the export's trace. The model can cause that, and so can another "
            "thread that exports, or prints a tensor, meanwhile."
        ),
    ),
    Signature(
        message=r"Trying to pop empty mode stack",
        file="/torch/_ops.py",
        functions=("_pop_mode_from_pre_dispatch",),
        verdict="thread-bug",
        hazards=("print-vs-export", "trace-vs-trace"),
        reason="Another thread exported, or printed a tensor, and so emptied this export's stack of modes.",
        advice=GUARD,
    ),
    Signature(
        message=r"not enough values to unpack \(expected 1, got 0\)",
        file="/_inductor/runtime/triton_heuristics.py",
        functions=("run",),
        shared="file",
        verdict="thread-bug",
        hazards=("caching-autotuner",),
        reason="Another thread's compile emptied this kernel's launchers for a moment, to copy it into the "
        "cache.",
        advice=GUARD,
        common=True,
    ),
    Signature(
        message=r"KeyError: 'custom'",
        file="/fx/traceback.py",
        functions=("annotate",),
        shared="file",
        verdict="thread-bug",
        hazards=("mask-vs-compile",),
        reason="Another thread replaced the shared `current_meta` while this one was inside `annotate`.",
        common=True,
    ),
    Signature(
        message=r"'NoneType' object is not a mapping",
        file="/triton/runtime/autotuner.py",
        shared="file",
        verdict="thread-bug",
        hazards=("triton-autotuner",),
        reason="Another thread left the same kernel, and cleared its arguments, while this one was "
        "autotuning it.",
        advice=GUARD,
        source="self.nargs",
        common=True,
    ),
    Signature(
        message=r"_ensureCUDADeviceGuardSet> returned a result with an exception set"
        r"|Fatal Python error: Segmentation",
        file="/_subclasses/fake_tensor.py",
        functions=("__enter__",),
        shared="function",
        verdict="thread-bug",
        hazards=("device-guard",),
        reason="The first thread to compile has exited, and freed the device guard that this compile uses.",
        advice=GUARD,
        common=True,
    ),
    Signature(
        message=r"cannot schedule new futures after interpreter shutdown",
        file="/concurrent/futures/thread.py",
        functions=("submit",),
        verdict="not-a-race",
        reason=(
            "The main thread had returned, so Python had begun to shut down. A compile needs a thread pool."
        ),
        advice="Join this thread before the main thread returns.",
    ),
    Signature(
        message=r"Kernel requires a runtime memory allocation, but no allocator was set",
        file="/triton/runtime/_allocation.py",
        verdict="not-a-race",
        reason="Triton keeps its allocator for each thread, and this thread has none.",
        advice="Call `triton.set_allocator` in each thread, such as in a pool's `initializer`.",
    ),
    Signature(
        message=r"checkpoint: Unpack is being triggered for a tensor that was already",
        file="/utils/checkpoint.py",
        verdict="not-a-race",
        reason="One backward pass read a checkpointed block's saved tensor twice.",
        advice="Read `ctx.saved_tensors` only once in each custom backward.",
    ),
    Signature(
        message=r"^AssertionError:?$",
        file="/_inductor/cudagraph_trees.py",
        functions=("get_obj",),
        shared="file",
        verdict="thread-bug",
        hazards=("cudagraph-tls",),
        reason=(
            "CUDA graph trees keep their state on the thread that imported them, and this is another thread."
        ),
        advice=GUARD,
        fixed_in=13,
        common=True,
    ),
)
ANY_MESSAGE = re.compile("|".join(known.message for known in SIGNATURES if not known.message.startswith("^")))


def sharing(frame: Frame) -> tuple[str, ...]:
    """The hazards whose shared state the code of this `frame` holds."""
    for known in SIGNATURES:
        functions = known.functions if known.shared == "function" else ()
        if known.shared and frame.is_in(known.file, *functions):
            return known.hazards
    return ()


def signature_of(exception: str) -> Signature | None:
    return next((known for known in SIGNATURES if re.search(known.message, exception)), None)


_PHRASES = {
    phrase: known
    for known in SIGNATURES
    for phrase in re.findall(r"[\w '.=>-]{26,}", known.message.replace("\\.", "."))
}
_PART = re.compile("|".join(re.escape(part) for phrase in _PHRASES for part in (phrase[:12], phrase[-24:])))


def wrapped_in(line: str) -> Signature | None:
    """The known message that this line ends in the middle of, or holds the end of. Not if it is source."""
    if '  "' in line or not _PART.search(line):
        return None
    text = line.rstrip(" |│┃║")
    for phrase, known in _PHRASES.items():
        if phrase[-24:] in text or (
            phrase[:12] in text and phrase.startswith(text[text.rfind(phrase[:12]) :])
        ):
            return known
    return None
