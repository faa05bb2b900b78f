"""The table of known failures. Each is a message together with the frame that raises it."""

import re
from dataclasses import dataclass, replace
from typing import Literal

Verdict = Literal["thread-bug", "not-a-race", "inconclusive", "unknown"]

GUARD = "Start the program with `import fxlab.guard; fxlab.guard.install()`, or run `fxlab exec train.py`."
WATCH = "To find the culprit thread, run `fxlab exec --watch --no-guard train.py`."
RESTART = "Restart the process: overlapping traces leave torch broken until it exits."
TRACE_THE_ORIGINAL = (
    "Trace the function as it was before `torch.compile` wrapped it, and export outside a trace."
)
WHOLE_LOG = "Run `fxlab triage` on the whole, unfiltered log."


@dataclass(frozen=True)
class Signature:
    message: str  # a regular expression
    file: str  # how the path of the raising frame ends
    functions: tuple[str, ...]  # empty for any function in that file
    verdict: Verdict
    hazards: tuple[str, ...]
    reason: str
    advice: str = f"{GUARD} {WATCH}"
    # Tells the raising frame from one that an error only passes through, where tracebacks are mixed.
    source: str = ""
    # Any program may raise it, so the message alone points at nothing.
    common: bool = False
    fixed_in: int = 0  # 13 if upgrading to torch 2.13 fixes it
    # A log may print the cause near the failure. This finds it, and `given_cause` follows it in the advice.
    cause: str = ""
    given_cause: str = ""

    def raised_in(self, path: str, function: str) -> bool:
        return path.endswith(self.file) and (not self.functions or function in self.functions)


FX_CHECK = Signature(
    r"Detected that you are using FX to symbolically trace a dynamo-optimized function",
    "/_dynamo/eval_frame.py",
    ("compile_wrapper", "_fn"),
    "thread-bug",
    ("compile-vs-call", "compile-vs-compile", "trace-vs-call"),
    "torch says FX is tracing, but this thread has no `trace` frame: another thread set the shared flag.",
    fixed_in=14,
)
FOREIGN_MODULE = Signature(
    r"module is not installed as a submodule",
    "/fx/_symbolic_trace.py",
    ("path_of_module",),
    "thread-bug",
    ("trace-vs-module", "trace-vs-call"),
    "A tracer got this module call, but this thread has no `trace` frame: another patched `nn.Module`.",
)
LOST_PATCHER = Signature(
    r"CURRENT_PATCHER (?:is None in finally block|was changed during a revert_all_patches)",
    "/fx/_symbolic_trace.py",
    ("_new_patcher", "_maybe_revert_all_patches"),
    "thread-bug",
    ("trace-vs-trace",),
    "The shared patcher changed under this trace: another thread's trace overlapped it.",
    f"{RESTART} {GUARD}",
)
PATCH_REENTERED = Signature(
    r"prior should be empty when entering ConfigPatch",
    "/utils/_config_module.py",
    ("__enter__",),
    "thread-bug",
    ("config-leak",),
    "A function decorated with `config.patch` was entered while another thread was inside it.",
    fixed_in=12,
)
RECOMPILE_LIMIT = Signature(
    r"Dynamo recompile limit exceeded|FailOnRecompileLimitHit: |RecompileLimitExceeded: "
    r"|hit config\.\w{0,30}_limit",
    "/_dynamo/exc.py",
    (),
    "inconclusive",
    ("config-lost", "duplicate-compile", "accumulated-limit"),
    "The recompile limit was hit. A limit raised on another thread, which this one does not see from "
    "torch 2.12 on, looks the same as a limit that is too low, or as one that threads used up by "
    "compiling the same graph.",
    "Was the limit raised on another thread? Then set the config inside each worker, such as in a pool's "
    f"`initializer`. Do threads call the same function? {GUARD} "
    'Otherwise, find the cause of the recompiles with TORCH_LOGS="recompiles".',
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
    r"operation would make the legacy stream depend on a capturing"
    r"|operation not permitted when stream is capturing"
    r"|operation failed due to a previous error during capture",
    "",
    (),
    "inconclusive",
    (),
    "A CUDA call broke a CUDA graph capture. By default a capture forbids some calls on every thread, so "
    "another thread's call looks the same as one that the captured code made.",
    'Try `torch.cuda.graph(graph, capture_error_mode="thread_local")`, with the other threads on streams '
    "of their own; or finish every capture before those threads start. The guard does not cover this.",
)
CAPTURE_MET_A_THREAD = "A CUDA graph capture met another thread's CUDA call, and both threads failed."
NO_FRAMES = Signature(
    r"fullgraph=True found no compiled frames\. Compilation was not attempted",
    "/_dynamo/eval_frame.py",
    ("compile_wrapper",),
    "thread-bug",
    ("fullgraph-count",),
    "Torch 2.12 to 2.14 count compiled frames for the whole process, and another thread's call reset "
    "the count. (A function that dynamo was told to skip gives this message on every call.)",
    GUARD,
    fixed_in=15,
    cause=r"- \S+ \(.*:\d+\): \S.*",
)
SKIPPED_FRAMES = Signature(
    r"fullgraph=True found no compiled frames\. Skipped frames",
    "/_dynamo/eval_frame.py",
    ("compile_wrapper",),
    "not-a-race",
    (),
    "Dynamo skipped this function, and says why under the message. Later calls raise without the reason.",
    "Remove that cause, such as TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE, or drop `fullgraph=True`.",
)
RECOMPUTE_DIFFERS = Signature(
    r"Recomputed values for the following tensors have different metadata"
    r"|A different number of tensors was saved during the original forward"
    r"|trying to save more tensors during recomputation|An error happened while unpacking tensors",
    "/utils/checkpoint.py",
    (),
    "inconclusive",
    ("recompute-vs-compile",),
    "The recompute may have picked another graph than its forward, such as one that another thread had just "
    "compiled. A block that does not repeat itself exactly looks the same.",
    'TORCH_LOGS="recompiles" shows why there is another graph. If it is a new shape, compile checkpointed '
    f"blocks with `dynamic=False`, or with `dynamic=True` from the start. If threads share a block: {GUARD}",
    cause=r"- (?:\d+/\d+(?:_\d+)?): \S.*",
    given_cause="So a function was compiled again. Keep that the same in the forward and the backward pass.",
)
VALUE_CHANGED = Signature(  # any other error while dynamo builds one of its guards counts too
    r"Guard failed on the same frame it was created|_dispatch_keys\(\): incompatible function arguments"
    r"|InternalTorchDynamoError: RuntimeError: \w+ (?:changed size|mutated) during iteration",
    "",
    (),
    "inconclusive",
    ("stale-graph",),
    "A value changed during a compile: what dynamo read at the end was not what it had traced. Another "
    "thread's change looks the same as one that the compile made itself, or as a bug in dynamo.",
    f"If another thread changes what the compiled code reads: {GUARD}",
    cause=r"(?<=\] )Name: .*[LG]\[.*|Guard fail reason: \S.*",
    given_cause="Start there: find what changes that value.",
)
SECOND_EXPORT = Signature(
    r"Mode slot already occupied by",
    "/torch/_ops.py",
    ("_set_mode_pre_dispatch",),
    "thread-bug",
    ("trace-vs-trace",),
    "Another thread was inside `torch.export`, which keeps its state in globals.",
    GUARD,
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
        r"Detected that you are using FX to torch\.jit\.trace a dynamo-optimized function",
        "/_dynamo/eval_frame.py",
        ("compile_wrapper", "_fn"),
        "not-a-race",
        (),
        "This thread called a compiled function inside `torch.jit.trace`, which threads do not share.",
        TRACE_THE_ORIGINAL,
    ),
    NO_FRAMES,
    SKIPPED_FRAMES,
    RECOMPUTE_DIFFERS,
    BROKEN_CAPTURE,
    VALUE_CHANGED,
    SECOND_EXPORT,
    replace(SECOND_EXPORT, message="_EXPORT_MODULE_HIERARCHY must not be", file="/_trace.py", functions=()),
    Signature(
        r"Index not registered in index_to_user_object_weakref",
        "/graph_bytecode_inputs.py",
        (),
        "thread-bug",
        ("stream-vs-compile",),
        "Another thread's compile or call emptied the table in which a running graph finds its streams.",
        GUARD,
    ),
    Signature(
        r"accessing tensor output of CUDAGraphs that has been overwritten",
        "",
        (),
        "inconclusive",
        ("cudagraph-step",),
        "Probably no race: a CUDA graph's output was used after the graph had run again. But another "
        "thread's compiled call can also end this thread's step early.",
        f"Clone that output before the next call. If it fails only while other threads run graphs: {GUARD}",
    ),
    Signature(
        r"(?<=Error: )fxlab\.guard: ",
        "",
        (),
        "thread-bug",
        (),
        "The guard met a race that it cannot make right, and raised rather than give a wrong result.",
        "Its message names the cause, and the way out.",
    ),
    Signature(
        r"is_initialized && !tls\.stack\.empty\(\) INTERNAL ASSERT FAILED",
        "/autograd/graph.py",
        ("__exit__",),
        "thread-bug",
        (),
        "A checkpoint failed earlier on another thread, which caught the error. The garbage collector freed "
        "that checkpoint on this thread, and so removed this thread's saved-tensor hooks.",
        "On the thread that catches a checkpoint's error, keep no reference to the error past its `except` "
        "block.",
        fixed_in=13,
    ),
    Signature(
        r"_CURRENT_DESERIALIZER is already set|Need access to current deserializer state",
        "/_export/serde/serialize.py",
        (),
        "thread-bug",
        ("load-vs-load",),
        "Another thread was inside `torch.export.load`, which keeps its state in a global.",
        GUARD,
    ),
    Signature(
        r"Global [\w ]*(?:default_dtype|deterministic_algorithms|allow_tf32)[\w ]*state changed while dynamo"
        r"|GLOBAL_STATE changed: [\w ]*(?:default_dtype|deterministic_algorithms|allow_tf32)"
        r"|you have used mix of the legacy and new APIs",
        "",
        (),
        "inconclusive",
        ("setting-stuck",),
        "A process-wide setting changed during a compile, or is half set. Another thread's change looks "
        "the same as one that this thread made.",
    ),
    Signature(
        r"We found a fake tensor in the exported program|Expected ProxyTorchDispatchMode, got",
        "",
        (),
        "inconclusive",
        ("print-vs-export",),
        "Part of the model ran outside the export's trace. The model can cause that, and so can another "
        "thread that exports, or prints a tensor, meanwhile.",
    ),
    Signature(
        r"Trying to pop empty mode stack",
        "/torch/_ops.py",
        ("_pop_mode_from_pre_dispatch",),
        "thread-bug",
        ("print-vs-export", "trace-vs-trace"),
        "Another thread exported, or printed a tensor, and so emptied this export's stack of modes.",
        GUARD,
    ),
    Signature(
        r"not enough values to unpack \(expected 1, got 0\)",
        "/_inductor/runtime/triton_heuristics.py",
        ("run",),
        "thread-bug",
        ("caching-autotuner",),
        "Another thread's compile emptied this kernel's launchers for a moment, to copy it into the cache.",
        GUARD,
        common=True,
    ),
    Signature(
        r"KeyError: 'custom'",
        "/fx/traceback.py",
        ("annotate",),
        "thread-bug",
        ("mask-vs-compile",),
        "Another thread replaced the shared `current_meta` while this one was inside `annotate`.",
        common=True,
    ),
    Signature(
        r"'NoneType' object is not a mapping",
        "/triton/runtime/autotuner.py",
        (),
        "thread-bug",
        ("triton-autotuner",),
        "Another thread left the same kernel, and cleared its arguments, while this one was autotuning it.",
        GUARD,
        source="self.nargs",
        common=True,
    ),
    Signature(
        r"_ensureCUDADeviceGuardSet> returned a result with an exception set"
        r"|Fatal Python error: Segmentation",
        "/_subclasses/fake_tensor.py",
        ("__enter__",),
        "thread-bug",
        ("device-guard",),
        "The first thread to compile has exited, and freed the device guard that this compile uses.",
        GUARD,
        common=True,
    ),
    Signature(
        r"cannot schedule new futures after interpreter shutdown",
        "/concurrent/futures/thread.py",
        ("submit",),
        "not-a-race",
        (),
        "The main thread had returned, so Python had begun to shut down. A compile needs a thread pool.",
        "Join this thread before the main thread returns.",
    ),
    Signature(
        r"Kernel requires a runtime memory allocation, but no allocator was set",
        "/triton/runtime/_allocation.py",
        (),
        "not-a-race",
        (),
        "Triton keeps its allocator for each thread, and this thread has none.",
        "Call `triton.set_allocator` in each thread, such as in a pool's `initializer`.",
    ),
    Signature(
        r"checkpoint: Unpack is being triggered for a tensor that was already",
        "/utils/checkpoint.py",
        (),
        "not-a-race",
        (),
        "One backward pass read a checkpointed block's saved tensor twice.",
        "Read `ctx.saved_tensors` only once in each custom backward.",
    ),
    Signature(
        r"^AssertionError:?$",
        "/_inductor/cudagraph_trees.py",
        ("get_obj",),
        "thread-bug",
        ("cudagraph-tls",),
        "CUDA graph trees keep their state on the thread that imported them, and this is another thread.",
        GUARD,
        fixed_in=13,
        common=True,
    ),
)
ANY_MESSAGE = re.compile("|".join(known.message for known in SIGNATURES if not known.message.startswith("^")))
# In these files any function may meet the shared state; in the next, only those that a signature names.
_SHARED_FILES = (
    "/autotuner.py",
    "/triton_heuristics.py",
    "/cudagraph_trees.py",
    "/serialize.py",
    "/traceback.py",
)
_PARTLY_SHARED_FILES = ("/_symbolic_trace.py", "/_config_module.py", "/fake_tensor.py")


def sharing(path: str, function: str) -> tuple[str, ...]:
    """The hazards whose shared state this code holds."""
    for known in SIGNATURES:
        if (known.file.endswith(_SHARED_FILES) and path.endswith(known.file)) or (
            known.file.endswith(_PARTLY_SHARED_FILES) and known.raised_in(path, function)
        ):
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
