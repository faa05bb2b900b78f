"""What each finding of `fxlab check` means, and what to do about it, for a reader who is new to fxlab."""

from typing import NamedTuple

GET_FXLAB = (
    "Ask whoever sent you this page for fxlab {version}, which made it. It is not on PyPI. In that folder, "
    "run `pip install --no-deps .` with the job's Python."
)
ANSWERS = {
    "needs-guard": "Yes, and fxlab's guard fixes it.",
    "still-at-risk": "Yes.",
    "at-risk": "Yes.",
    "nothing-found": "No risk was found.",
    "no-overlap": "The check could not tell.",
    "fails-anyway": "The check could not tell.",
}
ONLY_WATCHED = "This run was only watched, so it has no verdict."
NOT_SEEN = (
    "The check does not see races in the job's own code or in other libraries, such as `from_pretrained` on "
    "several threads. To catch those, let the job compare its threads' results with a serial run."
)
ADD_THE_GUARD = (
    "Run this line before your threads start, in each process: `import fxlab.guard; fxlab.guard.install()`"
)
ADD_OWN_RNG = (
    "Give each thread a generator of its own, seed it with `torch.manual_seed`, and check that with "
    "`--own-rng`. Run this line before your threads start, in each process: "
    "`import fxlab.guard; fxlab.guard.install(own_rng=True)`"
)
APPLY_EVERY_PATCH = "The job's own guard lacks some patches. Call its `install()` with no `only` or `skip`."
INSTALL_SOONER = "The job has the guard by its end. Make sure that it is installed before any thread starts."
OWN_GENERATOR = {
    "cpu": "Give that thread a generator of its own, `torch.Generator().manual_seed(seed)`. Or use "
    "`own_rng=True`, and seed with `torch.manual_seed`.",
    "cuda": "Give each thread a GPU of its own, call `torch.cuda.set_device` before the seed, and pass "
    "`own_rng=True` to the guard. Or give it a generator of its own: "
    "`torch.Generator(device).manual_seed(seed)`.",
    "python": "Give each thread, or each request, a generator of its own: `random.Random(seed)`.",
    "numpy": "Give each thread, or each request, a generator of its own: `numpy.random.default_rng(seed)`.",
}
RUN_AFRESH = "Clear what the first run left, such as an output folder, and check again with `--guarded-only`."
REPORT_THE_GUARD = (
    "If that fails too, the guard may be at fault: please report it, and do not install it yet."
)
LEFT_OUT = (
    "Left out, since they can hold secrets: the job's arguments, output and source code, the names of its "
    "folders, threads, functions and error classes, and the message of any error that is not a known race. "
    "The sender can put them back with `--include-private`."
)
METHOD = (
    "fxlab's guard is a set of patches that keep what `torch.compile` does on one thread away from the "
    "others. The check can run the job without it (the plain run), with it (the guarded run), or with "
    "whatever guard the job installs for itself (the as-is run). It pauses "
    "every compile for up to 3 seconds, so that other threads meet the compile every time, and not just by "
    "bad luck. It covers only the code and the inputs that ran."
)


class Explanation(NamedTuple):
    title: str
    cost: str
    way_around: str = "The guard does not cover this. Put one lock around the lines named, or use processes."
    # Stands in for a finding's own text in what is sent, where that text quotes the job. See sending.py.
    when_sent: str = ""


EXPLANATIONS = {
    "race-error": Explanation(
        "One thread's compile made another thread fail",
        "While torch compiles or traces a model, it changes state that all threads share. Work that another "
        "thread does meanwhile can raise, so that request or training step is lost.",
        when_sent="met a known race",
    ),
    "draws-rewound": Explanation(
        "Random numbers are repeated",
        "One thread put a shared random generator back to an earlier state. Another thread then gets the "
        "same shuffles, samples or dropout masks twice, and nothing is logged.",
    ),
    "seed-clash": Explanation(
        "Threads reseed each other",
        "All threads share one random generator, so a seed in one changes the numbers of the others. Their "
        "results cannot be reproduced, and they may draw the same numbers twice.",
    ),
    "checkpoint-mismatch": Explanation(
        "The gradients are wrong",
        "Activation checkpointing runs a block again in the backward pass, and must draw the same random "
        "numbers. Another thread uses the generator meanwhile, so dropout gets another mask. Unless "
        "this finding is accepted, the check raises an error there, before the job can use the gradient.",
    ),
    "is-compiling": Explanation(
        "A thread took a branch that is meant for the compiler",
        "`torch.compiler.is_compiling()` was true because another thread was compiling. Code that asks it "
        "then skips or changes work, so results can differ with no error.",
    ),
    "setting-left": Explanation(
        "A process-wide setting was left at the wrong value",
        "All later work in the process uses that value, which can change its precision, results or speed.",
        "Set that setting once, before threads start. Or put one lock around every block that changes it, "
        "such as `sdpa_kernel`, or `from_pretrained` with a dtype.",
    ),
    "setting-compiled": Explanation(
        "A compile met another thread's temporary setting",
        "A graph keeps the settings that held while it was compiled, such as the attention backends that "
        "`sdpa_kernel` allows. If it depends on one, its speed, memory or rounding is changed for good.",
        "Compile before that thread starts, or put one lock around its block and each compiled call.",
    ),
    "eager": Explanation(
        "Compiled code silently ran uncompiled",
        "The results are right, but those calls lose the speed of `torch.compile`.",
        "Raise `torch._dynamo.config.recompile_limit` in each thread. With torch's default `dynamic`, a "
        "function needs up to two graphs for each device and variant; with `dynamic=False`, one for each "
        'shape on each device. TORCH_LOGS="recompiles" lists the causes. '
        "If `suppress_errors` is on, turn it off to see the error.",
        when_sent="ran compiled code in eager mode",
    ),
    "config-unseen": Explanation(
        "A thread compiled without the job's config",
        "From torch 2.12 each thread has its own config, and a new thread starts with torch's defaults.",
        "Set that config inside each worker, such as in a pool's `initializer`.",
        when_sent="compiled without a config value that the main thread had set",
    ),
    "stale-graph": Explanation(
        "An outdated graph is served for good",
        "Another thread changed a value after a compile had read it. Torch then stores the old graph under "
        "the new value, so later calls ignore the change, with no error. Unless this finding is accepted, "
        "the check raises an error there, before the job can use the graph.",
        when_sent="compiled a graph from a value that changed during the compile",
    ),
    "export-call": Explanation(
        "A model was called while another thread exported it",
        "An export puts fake parameters into the model itself, so the call gets a FakeTensor or an error.",
        "Export a copy, `copy.deepcopy(model)`, or export before the model starts to serve.",
    ),
    "device-guard": Explanation(
        "On a machine with no GPU, the process can crash",
        "This is a CUDA build of torch on a machine with no GPU. There, a compile can end in a segmentation "
        "fault once the first thread that compiled has exited. A machine with a GPU does not have this "
        "fault, so the check kept the job alive to see the rest.",
    ),
    "reset": Explanation(
        "Compiled code was freed while it was running",
        "The process can crash.",
        "Call `torch.compiler.reset()` only while no other thread runs compiled code.",
    ),
    "hang": Explanation(
        "The job hung",
        "It made no progress, and had to be stopped.",
        "Finish imports before threads start, and do not let a compile wait for another thread's compile.",
    ),
    "failure": Explanation(
        "The job failed without the guard, and not with it",
        "The cause is not one that fxlab knows.",
        when_sent="failed",
    ),
    "error": Explanation(
        "An error ended a thread or a task",
        "That work was lost. The check cannot tie the error to a thread bug that it knows.",
        when_sent="failed",
    ),
}
