"""Padding that cannot reach a result is left out, and other padding is kept."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from families import WORDS
from narrow import with_lora
from tiny_models import tiny_config
from torch import nn
from trainers import assert_same_run, run, sft
from twins import Twins, assert_same_changes, check_training, disturbed, own_loss, sgd, values_of
from wide_families import causal

import soybean
from soybean._record.deferred import mapped
from soybean._record.dispatch import Dispatch
from soybean._record.patterns import Pattern
from soybean._trace.calls import Call, Flattener

LONGEST = 40


def padded(lengths, left=False, prompt=0.0):
    """The first token of a row that is padded on the left keeps its label, which a padded position then predicts."""
    positions, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = positions < lengths
    ids = torch.randint(3, WORDS, mask.shape)
    labels = ids.masked_fill(~mask | (positions < prompt * lengths), -100)
    starts = (len(positions) - lengths) * left
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return ({name: x.gather(1, (positions - starts) % len(positions)) for name, x in batch.items()},)


def batches(**settings):
    rows = [LONGEST, 3, 9, 12, 5, 7], [LONGEST - 1, 14, 2, 6, 8, 3], [5, 17, 3, 4], [21]
    return [padded(lengths, **settings) for lengths in rows]


def packed_rows(compiled):
    """The rows and their length, for each packed query."""
    embeddings = (next(x for x in query.calls if x.name == "embedding") for query in compiled if query.is_packed)
    return [tuple(x.meta.shape[:2]) for x in embeddings]


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {}, {"devices": "cpu"}),
        ("llama", {"left": True}, {"strategy": "data"}),
        ("llama", {"prompt": 0.75}, {"strategy": "pipeline"}),
        ("mistral", {"left": True, "prompt": 0.5}, {"strategy": "random:1", "devices": "cpu:3"}),
        ("gpt2", {"left": True}, {"microbatches": 2}),
        ("opt", {"prompt": 0.6}, {"strategy": "tensor"}),
        ("gemma2", {}, {"strategy": "random:2"}),
        ("qwen3_moe", {"prompt": 0.75}, {"strategy": "random:3"}),
        ("gpt_oss", {}, {"strategy": "fsdp"}),
        ("phi3", {}, {"devices": "cpu"}),
    ],
)
def test_the_updates_are_pytorchs(kind, settings, options, compiled):
    model, loss, _ = causal(kind)
    twins = check_training(model, loss, batches(**settings), **options)
    assert packed_rows(compiled)
    batch = padded([LONGEST, 4, 9, 3, 3, 8], **settings)
    assert twins.step.evaluate(*batch) == pytest.approx(loss(twins.twin.eval(), *batch).item(), rel=1e-5)
    assert twins.step.verify(*batch)


def test_an_encoder_keeps_the_tokens_after_the_last_label(compiled):
    model = disturbed(transformers.AutoModelForMaskedLM.from_config(tiny_config("bert", is_decoder=False)))
    some = batches()
    for (batch,) in some:
        batch["labels"][:, 2:] = -100
    check_training(model, own_loss, some, devices="cpu")
    assert packed_rows(compiled)


def test_batches_of_many_lengths_share_a_program(compiled):
    model, loss, _ = causal("llama")
    some = [padded([length, 60 - length, 3, 5]) for length in range(LONGEST, 30, -1)]
    check_training(with_lora(model), loss, some, devices="cpu")
    assert packed_rows(compiled) == [(1, 64)] and len(compiled) == 2


def test_later_blocks_of_a_new_length_are_recorded_as_pytorch_would_have_them(monkeypatch):
    def recorded(layers):
        torch.manual_seed(0)
        model = with_lora(transformers.AutoModelForCausalLM.from_config(tiny_config("llama", num_hidden_layers=layers)))
        step = soybean.parallelize(model, sgd(model), own_loss, padded([LONGEST, 5]), devices="cpu")
        expanded.clear()
        flat.clear()
        step(*padded([LONGEST - 1, 6]))
        return len(expanded), [
            (x.key, x.op, mapped(lambda y: y.key, (x.args, x.kwargs), Call), repr(x.meta), x.module)
            for x in flat[0].calls
        ]

    expanded, flat, expand, flatten = [], [], Dispatch.expand, Flattener.__init__
    monkeypatch.setattr(Dispatch, "expand", lambda *args: (expanded.append(0), expand(*args))[1])
    monkeypatch.setattr(Flattener, "__init__", lambda self, *args: (flat.append(self), flatten(self, *args))[1])
    (few, _), (more, calls) = recorded(2), recorded(6)
    monkeypatch.setattr(Pattern, "of", lambda *args: None)
    every, expected = recorded(6)
    assert calls == expected and more - few < every / 8


def test_the_head_computes_only_what_counts(compiled):
    model, loss, _ = causal("llama")
    check_training(model, loss, [padded([32, 32], prompt=0.8)], devices="cpu")
    [scores] = (x.args[0] for x in compiled[-1].calls if x.name == "cross_entropy_loss")
    assert packed_rows(compiled) == [(1, 64)] and len(scores.meta) == 16


def test_dropout_has_the_masks_of_the_batch_as_it_is(compiled):
    def keeping_the_logits(model, batch):
        output = model(**batch)
        return output.loss, {"logits": output.logits}

    model, some = with_lora(causal("llama")[0], lora_dropout=0.3), batches(prompt=0.7)
    start, ends = values_of(model), []
    for loss, strategy in ((keeping_the_logits, "auto"), (own_loss, "auto"), (own_loss, "random:4")):
        assert bool(packed_rows(compiled)) == (strategy != "auto")
        own = copy.deepcopy(model)
        step = soybean.parallelize(own, sgd(own), loss, some[0], devices="cpu:2", strategy=strategy, seed=1)
        for batch in some:
            step(*batch)
        ends.append(values_of(own))
    for end in ends[1:]:
        assert_same_changes(start, end, ends[0])


class Tagger(nn.Module):
    def __init__(self, mixing):
        super().__init__()
        self.words, self.mixing, self.head = nn.Embedding(WORDS, 8), mixing, nn.Linear(8, WORDS)

    def forward(self, ids):
        return self.head(self.mixing(self.words(ids).mT).mT.tanh())


def by_labels(model, batch):
    return F.cross_entropy(model(batch["input_ids"])[:, :-1].mT, batch["labels"][:, 1:])


def by_mask(model, batch):
    return (model(batch["input_ids"]).square().sum(-1) * batch["attention_mask"]).sum() / batch["attention_mask"].sum()


def over_all_positions(model, batch):
    return by_labels(model, batch) + model(batch["input_ids"]).square().mean()


def filled_with_ones(model, batch):
    return model(batch["input_ids"])[..., 0].masked_fill(batch["attention_mask"] == 0, 1).sum() / 50


def with_neighbours(model, batch):
    scores = model(batch["input_ids"])
    return F.cross_entropy((scores[:, :-1] + scores[:, 1:]).mT, batch["labels"][:, :-1])


@pytest.mark.parametrize(
    ("mixing", "loss", "is_packed"),
    [
        (nn.Identity, by_labels, True),
        (nn.Identity, by_mask, True),
        (nn.Identity, over_all_positions, False),
        (nn.Identity, filled_with_ones, False),
        (nn.Identity, with_neighbours, False),
        (lambda: nn.Conv1d(8, 8, 3, padding=1), by_labels, False),
        (lambda: nn.BatchNorm1d(8), by_labels, False),
        (lambda: nn.Softmax(2), by_labels, False),
    ],
)
def test_padding_that_reaches_the_loss_is_kept(mixing, loss, is_packed, compiled):
    check_training(Tagger(mixing()), loss, batches())
    assert bool(packed_rows(compiled)) == is_packed


def test_so_is_that_in_a_routers_loss_or_under_no_mask(compiled):
    model, loss, _ = causal("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    some = [({"input_ids": batch["input_ids"], "labels": batch["labels"]},) for (batch,) in batches(left=True)]
    check_training(model, loss, some)
    assert not packed_rows(compiled)
    check_training(causal("llama")[0], loss, some)


def test_a_bad_token_is_named():
    twins = Twins(*causal("llama")[:2], batches()[0])
    (batch,) = padded([9, 3, 4])
    batch["input_ids"][0, 1] = 1000
    with pytest.raises(soybean.InputError, match="one is 1000"):
        twins.step(batch)


def test_trl_keeps_its_metrics(tmp_path, compiled):
    folders = tmp_path / "ours", tmp_path / "theirs"
    assert_same_run(run(sft, folders[0], {"devices": "cpu"}), run(sft, folders[1]), *folders)
    assert packed_rows(compiled)
