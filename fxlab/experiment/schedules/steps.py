"""What a thread may do in a schedule. Each step is an expression, over the names of prelude.py."""

from typing import NamedTuple

CALLS = (
    *(f"call(fast_net, net, {count})" for count in (4, 4, 6)),
    *(f"call(fast_function, function, {count})" for count in (4, 4, 6)),
)
EAGER_CHECKPOINTS = ("train(block, 4)", "train(block, 6, reentrant=True)")
COMPILED_CHECKPOINTS = ("train(fast_block, 4)", "train(fast_block, 4)", "train(fast_block, 6)")
SYMBOLIC_TRACE = "torch.fx.symbolic_trace(net)"
TRACES = (
    SYMBOLIC_TRACE,
    "torch.fx.experimental.proxy_tensor.make_fx(lambda x: net(x))(rows(4))",
    "torch.export.export(net, (rows(4),))",
)
DRAWS = (
    "draw()",
    "draw()",
    "torch.manual_seed({seed})",
    "torch.random.fork_rng()(lambda: (torch.manual_seed({seed}), torch.rand(5)))()",
)
RESTORE = "torch.set_rng_state((torch.get_rng_state(), draw())[0])"
# Steps with one of these words put the shared generator back, as on plain torch, so draws may then repeat.
REWINDING = ("set_rng_state", "fork_rng", "train(block", "train(fast_block")
ERRORS = (
    "fails(lambda: fast_function(rows(1)))",
    "fails(lambda: checkpoint(function, rows(1), use_reentrant=False))",
    "fails(lambda: torch.fx.symbolic_trace(lambda x: function([x])))",
)
# What a thread sees of the process while others work. The program never changes these.
LOOKS = (
    "expect(type(net(rows(4))), torch.nn.Parameter.__base__)",
    "expect((torch.compiler.is_compiling(), torch.is_anomaly_enabled()), (False, False))",
    "expect(min(torch.ones(()), torch.tensor(torch.nan)).item(), 1)",
    "expect(torch.fx.traceback.has_preserved_node_meta(), False)",
)
ALL = (*CALLS, *EAGER_CHECKPOINTS, *COMPILED_CHECKPOINTS, *TRACES, *DRAWS, RESTORE, *ERRORS, *LOOKS)
HAND_OVERS = ("pool.submit(lambda: {step}).result(60)", "on_a_new_thread(lambda: {step})")


class Change(NamedTuple):
    """Something that compiled code reads: how to write it, how to read it, and values, the first as it is."""

    write: str
    read: str
    values: tuple[str, ...]


NEW_SUBMODULE = Change(
    "setattr(net, 'activation', {}())", "type(net.activation)", ("torch.nn.Tanh", "torch.nn.ReLU")
)
ATTRIBUTES = (
    Change("net.train({})", "net.dropout.training", ("True", "False")),
    Change("setattr(net, 'scale', {})", "net.scale", ("2.0", "0.5", "3.0")),
    Change("globals().update(SHIFT={})", "SHIFT", ("1", "2", "5")),
    Change("net.options.update(power={})", "net.options['power']", ("1", "2")),
    Change("net.stages.__setitem__(slice(None), {})", "net.stages", ("[torch.sin]", "[torch.cos] * 2", "[]")),
    NEW_SUBMODULE,
    Change("net.linear.bias.requires_grad_({})", "net.linear.bias.requires_grad", ("True", "False")),
)
SETTINGS = (
    Change("torch.set_default_dtype({})", "torch.get_default_dtype()", ("torch.float32", "torch.float64")),
    Change("torch.set_deterministic_debug_mode({})", "torch.get_deterministic_debug_mode()", ("0", "2")),
    Change(
        "torch.set_float32_matmul_precision({})",
        "torch.get_float32_matmul_precision()",
        ("'highest'", "'high'"),
    ),
    Change(
        "setattr(torch.backends.cudnn, 'benchmark', {})", "torch.backends.cudnn.benchmark", ("False", "True")
    ),
)
