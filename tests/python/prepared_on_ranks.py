"""What test_prepare.py has each of two ranks do."""

import copy

import pytest
import torch
from families import llama
from torch.nn.utils import clip_grad_norm_
from twins import assert_same_changes, sgd, values_of

import soybean

rank = soybean.rank()
for is_local, strategy, make_optimizer in (
    (True, "pipeline", sgd),
    (True, "random:1", lambda model: torch.optim.RMSprop(model.parameters(), 0.003, eps=1e-4)),
    (False, "fsdp", sgd),
):
    torch.manual_seed(0)
    model, _, batch = llama()
    twin, start = copy.deepcopy(model), values_of(model)
    optimizer, twins_optimizer = make_optimizer(model), make_optimizer(twin)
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
