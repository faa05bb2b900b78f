"""lab.guarded, called from a notebook's cells."""

import sys

from conftest import ROOT, run_python

from fxlab.experiment.workbench import Workbench

CELLS = f"""
import torch
import torch.nn.functional as F
from fxlab.experiment.workbench import Workbench

lab, scale, folder = Workbench("quick", "cpu"), 2, "a name that the harness must not mind"

class Mine(torch.nn.Module):
    def forward(self, x):
        return F.relu(x) * scale

def compiled_in_a_sequential():
    net = torch.nn.Sequential(Mine())
    return net, torch.compile(net, backend="eager", fullgraph=True)(torch.ones(1)).item(), folder

net, value, _ = lab.guarded(compiled_in_a_sequential)
scale = 3
assert (value, type(net[0]), net(torch.ones(1)).item()) == (2, Mine, 3)
assert lab.guarded(compiled_in_a_sequential)[1] == 3

def returns_a_function_that_uses_a_config():
    global scale
    scale, config = 4, torch._dynamo.config
    return lambda: (scale, config.recompile_limit)

assert (lab.guarded(returns_a_function_that_uses_a_config)(), scale) == ((4, 8), 3)

def behind_the_recipe():
    import sys
    sys.path.append({str(ROOT / "data" / "examples")!r})
    from background_compile import compile_in_background, jobs
    serve = compile_in_background(Mine(), backend="eager")
    serve(torch.ones(1)), jobs.join(), serve(torch.ones(1))
    return serve.calls

assert lab.guarded(behind_the_recipe) == dict(compiled=1, eager=1)
"""


def test_a_cells_module_compiles_there_and_comes_back_as_the_cells_own(script):
    done = run_python(sys.executable, script(CELLS))
    assert done.returncode == 0, done.stderr


def test_for_another_version_of_python_it_runs_on_the_kernels_and_says_so(capsys):
    lab = Workbench("quick", "cpu")
    lab.takes_functions = False
    assert lab.guarded(lambda: sys.executable) == sys.executable
    assert "so this runs on torch" in capsys.readouterr().out
