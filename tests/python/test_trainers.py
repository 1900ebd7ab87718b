"""transformers' Trainer and TRL's, with and without soybean.prepare."""

from pathlib import Path

import pytest
import torch
from launch import run_python
from trainers import assert_same_run, dpo, plain, run, sft

import soybean
from soybean._native import Mode


@pytest.mark.parametrize(
    ("kind", "options", "more"),
    [
        (plain, {"devices": "cpu:3", "strategy": "random:1"}, {}),
        (plain, {"devices": "cpu"}, {"optim": "sgd", "label_smoothing_factor": 0.1, "max_grad_norm": 0}),
        (sft, {"devices": "cpu:2", "strategy": "random:2"}, {}),
        (sft, {"devices": "cpu:2"}, {"packing": True, "optim": "rmsprop"}),
        (dpo, {"devices": "cpu:2", "strategy": "random:3"}, {}),
    ],
)
def test_the_logs_and_checkpoints_are_those_without_us(kind, options, more, tmp_path, compiled, capfd):
    folders = tmp_path / "ours", tmp_path / "theirs"
    assert_same_run(run(kind, folders[0], options, **more), run(kind, folders[1], **more), *folders)
    assert "SoyBean: Plan" in capfd.readouterr().err
    # The metrics cost no forward pass.
    assert compiled and all(query.mode != Mode.PREVIEW for query in compiled)


@pytest.mark.parametrize("kind", [plain, sft, dpo])
def test_a_pipeline_is_filled_with_micro_batches(kind, tmp_path, capfd):
    folders, options = (tmp_path / "ours", tmp_path / "theirs"), {"devices": "cpu:2", "strategy": "pipeline"}
    assert_same_run(run(kind, folders[0], options), run(kind, folders[1]), *folders)
    assert "micro-batches, with the same result" in capfd.readouterr().err


def test_two_ranks_under_torchrun_follow_ddp(tmp_path):
    run_python(Path(__file__).with_name("trainers.py"), tmp_path, ranks=2, launcher="torchrun")


def test_resuming_from_us_and_to_us(tmp_path):
    expected = run(sft, tmp_path / "theirs")
    run(sft, tmp_path / "ours", {"devices": "cpu:2"})
    for start, options in (("theirs", {"devices": "cpu:2"}), ("ours", None)):
        logs = run(sft, tmp_path / f"after {start}", options, tmp_path / start / "checkpoint-2")
        # The last line is a mean over this run's steps, and TRL counts the tokens anew.
        kept = [
            [{key: x for key, x in line.items() if "num_tokens" not in key} for line in each[:-1]]
            for each in (logs, expected)
        ]
        assert_same_run(*kept, tmp_path / f"after {start}", tmp_path / "theirs")


def test_bf16_is_near(tmp_path):
    ours, theirs = (run(sft, tmp_path / str(bool(each)), each, bf16=True) for each in ({"devices": "cpu"}, None))
    losses = [[line["loss"] for line in logs if "loss" in line] for logs in (ours, theirs)]
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)


def test_another_way_of_splitting_is_refused(tmp_path):
    trainer = plain(tmp_path)
    trainer.args.deepspeed = "zero3.json"
    with pytest.raises(soybean.InputError, match="set up for DeepSpeed"):
        soybean.prepare(trainer)
