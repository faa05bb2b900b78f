"""Python runs this as it starts, in the children of `fxlab exec`. It must parse on any Python 3."""

import importlib
import importlib.util
import json
import os
import sys

here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
ours = sys.modules.pop(__name__)
try:
    if importlib.util.find_spec(__name__):  # the one that this file hides
        importlib.import_module(__name__)
finally:
    sys.modules.setdefault(__name__, ours)

if sys.version_info >= (3, 11) and "FXLAB_EXEC" in os.environ:
    # By path, since the child's Python may have no fxlab, or another one.
    package = os.path.normpath(os.path.join(here, "..", "..", "..", "__init__.py"))
    spec = importlib.util.spec_from_file_location("fxlab", package)
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault("fxlab", importlib.util.module_from_spec(spec)))
    importlib.import_module("fxlab.tools.exec.arming").join_as_child()
elif "FXLAB_EXEC" in os.environ and importlib.util.find_spec("torch"):
    problem = sys.executable + " is older than Python 3.11"
    sys.stderr.write("fxlab: " + problem + ", so it runs without the guard\n")
    _, record, run = json.loads(os.environ["FXLAB_EXEC"])[:3]
    if record:
        with open(record + "." + run, "a") as unreached:
            unreached.write(problem + "\n")
