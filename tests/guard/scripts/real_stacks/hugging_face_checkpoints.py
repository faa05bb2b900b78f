"""A Hugging Face model with dropout and gradient checkpointing: beside a prefetch thread, and in threads."""

import copy
from functools import partial

import torch
from parts import (
    TOKENS,
    before_each_dropout,
    gradients,
    gradients_beside_prefetch,
    in_threads,
    language_model,
    serially,
)

import fxlab.guard

torch.manual_seed(0)
BASE = language_model().train()
FORMS = [{"use_reentrant": True}, {"use_reentrant": False}]


def model_with(form):
    model = copy.deepcopy(BASE)
    if form:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=form)
    return model


def loss_of(model):
    return model(TOKENS, labels=TOKENS).loss


def seeded_step(form, seed, meet):
    model = model_with(form)
    before_each_dropout(model, meet)
    torch.manual_seed(seed)
    loss_of(model).backward()
    return gradients(model)


right = gradients_beside_prefetch(model_with(None), loss_of)
serial = serially(partial(seeded_step, None))
for form in FORMS:
    assert gradients_beside_prefetch(model_with(form), loss_of) != right, f"plain torch is right with {form}"
    assert in_threads(partial(seeded_step, form)) != serial, f"plain torch keeps seeds apart with {form}"

fxlab.guard.install(strict=True)
for form in FORMS:
    assert gradients_beside_prefetch(model_with(form), loss_of) == right, form

fxlab.guard.install(strict=True, own_rng=True)
for form in FORMS:
    assert in_threads(partial(seeded_step, form)) == serial, form
