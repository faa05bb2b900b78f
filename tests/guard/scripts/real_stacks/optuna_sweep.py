"""Under own_rng, an Optuna sweep over a PEFT model gives the same losses with three jobs as with one."""

import copy

import optuna
import torch
from parts import TOKENS, language_model, meeting_of, with_lora

import fxlab.guard

torch.manual_seed(0)
BASE = language_model()
BASE.gradient_checkpointing_enable()


def sweep(jobs):
    meet = meeting_of(jobs)

    def objective(trial):
        torch.manual_seed(trial.number)
        meet()
        model = with_lora(copy.deepcopy(BASE), trial.suggest_int("rank", 1, 6)).train()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            loss = model(TOKENS, labels=TOKENS).loss
            meet()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    study = optuna.create_study()
    for rank in range(1, 7):  # a sampler's choices would depend on which trial asks first
        study.enqueue_trial({"rank": rank})
    study.optimize(objective, n_trials=6, n_jobs=jobs)
    return [trial.value for trial in study.trials]


serial = sweep(1)
assert len(set(serial)) == 6, serial
assert sweep(3) != serial, "plain torch keeps the trials' seeds apart"

fxlab.guard.install(strict=True, own_rng=True)
assert sweep(3) == serial
