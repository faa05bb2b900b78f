"""One thread: a function under torch.compiler.disable(recursive=False) must not be compiled."""

import torch

graphs = []


def backend(graph, inputs):
    graphs.append([node.name for node in graph.graph.nodes if node.op.startswith("call")])
    return graph.forward


@torch.compiler.disable(recursive=False)
def keep_eager(x):
    return x.sin() + (100 if torch.compiler.is_compiling() else 0)


@torch.compile(backend=backend)
def step(x):
    return keep_eager(x * 2).relu()


result = step(torch.zeros(1)).item()
print("result", result, "graphs", graphs)
assert result == 0 and not any("sin" in graph for graph in graphs), "the disabled function was compiled"
