"""What test_prepare.py has each of two ranks do."""

import copy

import accelerate
import pytest
import torch
from families import llama
from test_prepare import OPTIMIZERS
from torch.nn.utils import clip_grad_norm_
from twins import assert_same_changes, classify, mlp, values_of, vectors

import soybean

rank = soybean.rank()
for is_local, strategy, name in (
    (True, "pipeline", "SGD"),
    (True, "random:1", "RMSprop"),
    (False, "fsdp", "AdamW"),
    (False, "random:2", "Adafactor"),
    (True, "data", "8-bit AdamW"),
):
    torch.manual_seed(0)
    model, _, batch = llama()
    twin, start = copy.deepcopy(model), values_of(model)
    [optimizer], [twins_optimizer] = OPTIMIZERS[name](model), OPTIMIZERS[name](twin)
    soybean.prepare(model, optimizer, threads=1, strategy=strategy, local_batch=is_local)
    for step in range(3):
        batches = [batch(4, 9)[0], batch(3, 6)[0]][: 1 + is_local]
        own = batches[rank * is_local]
        losses = [twin(**each).loss for each in batches]
        (sum(losses) / len(losses)).backward()
        loss = model(**own).loss
        assert step != 1 or loss.item() == pytest.approx(losses[rank * is_local].item(), rel=1e-4)
        loss.backward()
        assert loss.item() == pytest.approx(losses[rank * is_local].item(), rel=1e-4)
        torch.testing.assert_close(
            *(clip_grad_norm_(each.parameters(), 0.5) for each in (model, twin)), rtol=1e-4, atol=0
        )
        if step == 2:
            soybean.sync(model)
            torch.testing.assert_close(model.lm_head.weight.grad, twin.lm_head.weight.grad)
        for each in (optimizer, twins_optimizer):
            each.step()
            each.zero_grad(set_to_none=step != 0)
    with torch.no_grad():
        torch.testing.assert_close(model(**own).logits, twin(**own).logits, rtol=1e-3, atol=1e-4)
    soybean.sync(model)
    assert_same_changes(start, values_of(model), values_of(twin))

# Accelerate gives each rank its own batches, and wraps the twin in DDP.
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
for name in ("SGD", "AdamW", "RMSprop", "Adafactor", "8-bit AdamW"):
    ends = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        own, rows = mlp(), torch.utils.data.TensorDataset(*vectors(32))
        start, [optimizer] = values_of(own), OPTIMIZERS[name](own)
        if is_ours:
            soybean.prepare(own, optimizer, threads=1, strategy="random:3", local_batch=True)
        model, optimizer, loader = accelerator.prepare(own, optimizer, torch.utils.data.DataLoader(rows, 4))
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(classify(model, x, y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        if is_ours:
            soybean.sync(own)
        ends.append(values_of(own))
    assert_same_changes(start, *ends)
