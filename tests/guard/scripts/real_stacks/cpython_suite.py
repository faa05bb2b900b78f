"""Run one of CPython's test modules, and write which tests did not pass: MODULE plain|guard|own_rng FILE."""

import gc
import json
import sys
import unittest
from pathlib import Path

import torch._dynamo  # noqa: F401 - so that the plain run differs only by the guard

import fxlab.guard

if __name__ == "__main__":  # the tests of process pools import this file again
    module, way, report = sys.argv[1:]
    if way != "plain":
        fxlab.guard.install(strict=True, own_rng=way == "own_rng")
    gc.freeze()  # these tests collect often, and each collection would go through all of torch
    result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromName(module))
    failed = sorted(test.id() for test, _ in result.failures + result.errors)
    Path(report).write_text(json.dumps({"ran": result.testsRun - len(result.skipped), "failed": failed}))
