"""Holds one step of a tiny model of every causal language model that transformers lists against PyTorch's.

Usage: python check_causal_models.py [--strategy S] [--devices D] [--part I/N] [KIND]...

It needs the wheel and transformers, and downloads nothing. It fails if any model is wrong.
"""

import argparse
import copy
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import soybean

sys.path.append(str(Path(__file__).parents[1] / "python"))
from tiny_models import WORDS, tiny_config
from twins import assert_same_changes, disturbed, own_loss, pytorch_step, values_of

MOST_PARAMETERS = 30_000_000


def tiny_model(kind):
    config = tiny_config(kind)
    with torch.device("meta"):
        count = sum(p.numel() for p in transformers.AutoModelForCausalLM.from_config(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    model = disturbed(transformers.AutoModelForCausalLM.from_config(config).float()).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def check(kind, options):
    """The verdict, and what there is to say."""
    torch.manual_seed(0)
    mask = (torch.arange(24) < torch.tensor([[24], [7], [9], [4]])).long()
    ids = torch.randint(3, WORDS, (4, 24)).masked_fill(mask == 0, 1)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    batch["labels"][0, :15] = -100
    try:
        model = tiny_model(kind)
        twin, start = copy.deepcopy(model), values_of(model)
        with torch.random.fork_rng():
            expected = pytorch_step(twin, torch.optim.SGD(twin.parameters(), 0.1), own_loss, [copy.deepcopy(batch)])
        if not all(p.isfinite().all() for p in twin.parameters()):
            raise ValueError("its step is not finite")
    except Exception as error:
        return "not trained by PyTorch", repr(error)
    try:
        step = soybean.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), own_loss, batch, **options)
        loss = step(batch)
    except Exception as error:
        return "refused", f"{type(error).__name__}: {error}"
    try:
        assert abs(loss - expected) <= 1e-4 * abs(expected), f"the loss is {loss}, and not {expected}"
        assert_same_changes(start, values_of(model), values_of(twin))
    except AssertionError as error:
        return "wrong", str(error)
    is_packed = bool(step._trainer.compiler.packer._queries)
    return "right" + ", without its padding" * is_packed, " ".join(op["op"] for op in step.plan.pytorch_ops)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", default="cpu:2")
    parser.add_argument("--part", default="0/1")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    first, parts = map(int, args.part.split("/"))
    counts = Counter()
    for kind in args.kinds[first::parts]:
        start = time.perf_counter()
        verdict, words = check(kind, {"strategy": args.strategy, "devices": args.devices})
        counts[verdict] += 1
        print(f"{kind}: {verdict} ({time.perf_counter() - start:.1f} s) {' '.join(words.split())[:600]}", flush=True)
    print(dict(counts))
    return counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
