import copy
from concurrent.futures import ThreadPoolExecutor

import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import WAIT, in_thread


def case_config_reaches_workers_exactly_as_without_the_guard():
    def observe():
        config, pool = torch._dynamo.config, ThreadPoolExecutor(1)
        seen = [pool.submit(lambda: config.recompile_limit).result(WAIT)]
        with config.patch(cache_size_limit=21), torch._inductor.config.patch({"triton.cudagraphs": True}):
            seen.append(in_thread(lambda: (config.recompile_limit, torch._inductor.config.triton.cudagraphs)))
            seen.append(pool.submit(lambda: config.recompile_limit).result(WAIT))
            config.recompile_limit = 22
            seen.append(config.recompile_limit)
        return [*seen, config.recompile_limit]

    expected = observe()
    guard.install()
    assert observe() == expected
    decorated = torch._dynamo.config.patch(recompile_limit=5)(lambda: torch._dynamo.config.recompile_limit)
    guard.uninstall()
    assert (decorated(), torch._dynamo.config.recompile_limit) == (5, 8)


def case_a_patch_can_be_copied_and_ends_though_its_dict_has_changed():
    guard.install()
    if guard.status()["config_layers"].state == "not needed":
        return  # this torch's own patches cannot be copied
    config, changes = torch._dynamo.config, {"recompile_limit": 3}
    with copy.deepcopy(config.patch(recompile_limit=5)):
        assert config.recompile_limit == 5
    with config.patch(changes):
        changes["verbose"] = changes.pop("recompile_limit")
    assert config.recompile_limit == 8
