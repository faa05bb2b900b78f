"""What the programs in this folder share: a tiny language model, and ways to force threads to overlap."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

TIMEOUT = 120
TOKENS = torch.arange(12).reshape(2, 6)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    dropout = {"resid_pdrop": 0.3, "attn_pdrop": 0.3}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0, use_cache=False))


def with_lora(model, rank=2):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=rank, target_modules=["c_attn"], lora_dropout=0.3, fan_in_fan_out=True, init_lora_weights=False
    )
    return get_peft_model(model, config)


def before_each_dropout(model, action):
    def hook(module, inputs):
        action()

    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.register_forward_pre_hook(hook)


def gradients(model):
    return torch.cat(
        [weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]
    ).tolist()


def gradients_beside_prefetch(model, loss_of):
    """One seeded step, in which another thread draws a batch just before each dropout, in both passes."""
    # With batches of one size, a recompute would meet the same draws again, and be right by chance.
    sizes = itertools.count(1)
    with ThreadPoolExecutor(1) as prefetch:
        before_each_dropout(model, lambda: prefetch.submit(torch.rand, next(sizes)).result(TIMEOUT))
        torch.manual_seed(1)
        loss_of(model).backward()
    return gradients(model)


def meeting_of(threads):
    """Return a function that holds each caller until that many `threads` have called it."""
    return threading.Barrier(threads, timeout=TIMEOUT).wait


def serially(job):
    return [job(seed, meeting_of(1)) for seed in range(3)]


def in_threads(job):
    meet = meeting_of(3)
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(job, range(3), [meet] * 3, timeout=TIMEOUT))
