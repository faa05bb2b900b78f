"""Any patch can fail or be removed, at any time, and the others stay whole."""

import contextlib
import importlib
import itertools
import random
import sys
import tempfile
import types
import warnings
from pathlib import Path

from fxlab import guard
from fxlab.guard.editing import edits, functions

from .helpers import a_compile
from .install import applied, differences, everything, load_what_install_loads

OPTIONS = ("own_rng", "release_gil")
_late_modules = (f"late_module_{number}" for number in itertools.count())


def install(names):
    options = {option: option in names for option in OPTIONS}
    guard.install(only=[name for name in names if name not in OPTIONS], **options)


def what_runs(places):
    """The live code or value at each of the `places`, and who listens to each service."""
    found = {}
    for place in places:
        if isinstance(place, functions.Function):
            live = [each.__code__ for each in functions.functions_in(place.module)]
            mine = [code for code in live if f"{code.co_qualname}.".startswith(f"{place.name}.")]
            syntax = [(code.co_code, code.co_names, code.co_varnames) for code in mine]
            found[place.module.__name__, place.name] = sorted(syntax)
        else:
            found[place.holder, place.name] = (
                vars(place.holder).get(place.name, edits.ABSENT) is place.original
            )
    for name, service in vars(guard.services).items():
        for key, value in vars(service).items() if isinstance(service, types.ModuleType) else ():
            if key.startswith(("on_", "around_", "own_", "listeners")):
                found[name, key] = len(value)
    return found


@contextlib.contextmanager
def failing(module, is_late):
    """The patch or service in `module` makes its edits, and then one that does not fit, now or later."""
    real, late = module.apply, next(_late_modules)

    def apply(own):
        real(own)
        own.rewrite(late if is_late else "threading", "no_such_function", {})

    apply.__module__, module.apply = real.__module__, apply
    try:
        yield late
    finally:
        module.apply = real


def case_what_runs_is_always_a_fresh_install_of_what_status_calls_applied():
    folder, chance = Path(tempfile.mkdtemp()), random.Random(0)
    sys.path.append(str(folder))
    warnings.simplefilter("ignore")
    install([*guard.status(), *OPTIONS])
    guard.uninstall()
    load_what_install_loads()
    before = everything()
    install(names := [*guard.status(), *OPTIONS])
    places = [edit.place for owner in edits.owners.values() for edit in owner.made]
    services = [sys.modules[name.removesuffix(".apply")] for name in edits.owners if ".services." in name]
    guard.uninstall()
    failures = 0
    for _ in range(6):
        for _ in range(2):
            chosen = chance.sample(names, chance.randint(3, 10))
            patches = [importlib.import_module(f"fxlab.guard.patches.{name}") for name in chosen]
            with failing(chance.choice(patches + services), is_late=chance.random() < 0.6) as late:
                install(chosen)
            install(chance.sample(names, 4))  # these come on top of the edits that are about to fail
            (folder / f"{late}.py").touch()
            importlib.invalidate_caches()
            importlib.import_module(late)
            failures += any(status.state == "cannot apply" for status in guard.status().values())
            running, claimed = what_runs(places), applied()
            guard.uninstall()
            for name in chance.sample(
                claimed, len(claimed)
            ):  # the order of installing does not matter either
                install([name])
            assert applied() == claimed
            fresh = what_runs(places)
            assert [place for place in fresh if fresh[place] != running[place]] == []
        guard.uninstall()
        assert not edits.owners and differences(before) == []
    assert failures >= 6
    guard.install()
    assert a_compile().shape == (3,)
    guard.uninstall()
    assert a_compile().shape == (3,)
