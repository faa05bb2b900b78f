"""Experiments that are neither a hazard nor a benchmark arm. Each runs in a throwaway process."""

# A module here, whose perform() returns a dict; or "module:function".
STUDIES = (
    "attention_check",
    "background",
    "census",
    "fake_gpus",
    "overhead",
    "same_numbers",
    "schedules",
    "schedules:without_races",
    "sweep",
)
ACTIVITIES = ("compile", "backward", "trace", "export")  # that the census can stop
# Words of the error that the guard raises where threads' checkpoints share a GPU.
SHARED_GPU_REFUSAL = "Give each thread a GPU of its own"
