"""A PEFT model exports to the graph that plain torch gives, strict or not, alone and beside an idle thread."""

import threading

import torch
from parts import TIMEOUT, TOKENS, language_model, with_lora

import fxlab.guard


def export(strict):
    torch.manual_seed(0)
    model = with_lora(language_model()).eval()
    program = torch.export.export(model, (TOKENS,), {"return_dict": False}, strict=strict)
    logits = program.module()(TOKENS, return_dict=False)[0]
    torch.testing.assert_close(logits, model(TOKENS).logits)
    return str(program.graph), list(program.state_dict), logits.tolist(), torch.get_rng_state().tolist()


plain = export(strict=False), export(strict=True)

fxlab.guard.install(strict=True)
assert (export(strict=False), export(strict=True)) == plain
threading.Thread(target=threading.Event().wait, args=[TIMEOUT], daemon=True).start()
assert (export(strict=False), export(strict=True)) == plain
