"""With own_rng, other people's libraries give on threads the numbers of a serial run on plain torch."""

import json

import pytest

from fxlab.experiment.scripts import run_script

GPT2 = """
import json, threading, torch
from concurrent.futures import ThreadPoolExecutor
from transformers import GPT2Config, GPT2LMHeadModel
torch.set_num_threads(1)
in_step = threading.Barrier({workers})
def fine_tune(seed):
    torch.manual_seed(seed)
    in_step.wait(60)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=32, n_embd=32, n_layer=2, n_head=2)).train()
    model.gradient_checkpointing_enable()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(12):
        in_step.wait(60)
        tokens = torch.randint(64, (4, 32))
        loss = model(tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    return losses
with ThreadPoolExecutor({workers}) as pool:
    print(json.dumps(list(pool.map(fine_tune, [1, 2, 3]))))
"""
OPTUNA = """
import json, threading, optuna, torch

torch.set_num_threads(1)
in_step = threading.Barrier({workers})
def objective(trial):
    torch.manual_seed(0)
    in_step.wait(60)
    net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.2), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(net.parameters(), trial.suggest_float("rate", 0.001, 0.1))
    for _ in range(20):
        x = torch.randn(16, 8)
        loss = (net(x) - x[:, :1]).square().mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    return loss.item()
study = optuna.create_study()
for number in range(1, 7):
    study.enqueue_trial(dict(rate=number / 100))
study.optimize(objective, n_trials=6, n_jobs={workers})
print(json.dumps(sorted([trial.params["rate"], trial.value] for trial in study.trials)))
"""


@pytest.mark.parametrize(("job", "workers"), [(GPT2, 3), (OPTUNA, 3)], ids=["gpt-2", "optuna"])
def test_threads_equal_the_serial_run(job, workers):
    def numbers(workers, remedy, **options):
        result = run_script(job.format(workers=workers), remedy, timeout=180, remedy_options=options)
        assert result.outcome == "ok", (result.detail, result.tracebacks)
        return json.loads(result.printed.splitlines()[-1])

    serial = numbers(1, "none")
    assert numbers(workers, "guard", own_rng=True) == serial
    assert numbers(workers, "none") != serial
