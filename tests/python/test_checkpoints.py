"""step.save and step.load."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from launch import LAUNCHERS, run_python
from resumable import Resumable, adam, assert_agree, assert_equal, batch_of
from safetensors import safe_open
from safetensors.torch import load_file
from twins import sgd

import soybean
from soybean import _background

HERE = Path(__file__).parent
MAIN = "checkpoint.safetensors"


def run_script(*arguments):
    command = [sys.executable, "-B", *map(str, arguments)]
    return subprocess.run(command, cwd=HERE, capture_output=True, text=True, timeout=400)


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
        for thread in threading.enumerate():
            if thread.name == "soybean checkpoint":
                thread.join()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("make_optimizer", [adam, sgd, lambda model: torch.optim.SGD(model.parameters(), 0.1)])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, make_optimizer):
    run = Resumable(0, make_optimizer, devices="cpu:2", strategy="fsdp").train(3)
    run.step.save(tmp_path / "new" / "folder")
    expected = run.train(3).values()

    same = Resumable(1, make_optimizer, devices="cpu:2", strategy="fsdp")
    same.step.load(tmp_path / "new" / "folder")
    assert same.step.steps == 3
    assert_equal(same.train(3).values(), expected)
    other = Resumable(2, make_optimizer, devices="cpu:3", strategy="random:1").train(1)
    other.step.load(str(tmp_path / "new" / "folder"))
    assert_agree(other.train(3).values(), expected)


def test_one_process_writes_whole_tensors_of_only_what_trains(tmp_path):
    run = Resumable(devices="cpu:3", strategy="fsdp").train(2)
    run.step.save(tmp_path, wait=True)
    assert [path.name for path in tmp_path.iterdir()] == [MAIN]
    expected = {name: x for name, x in run.values().items() if not name.startswith(("frozen.", "second.weight"))}
    assert_equal(load_file(tmp_path / MAIN), expected)
    with safe_open(tmp_path / MAIN, "pt") as file:
        assert (file.metadata()["format_version"], file.metadata()["step"]) == ("2", "2")


def test_bf16_products_resume_from_the_float32_masters(tmp_path):
    run, resumed = (Resumable(seed, devices="cpu:2", strategy="data", precision="bf16") for seed in (0, 1))
    run.train(2).step.save(tmp_path)
    resumed.step.load(tmp_path)
    assert_equal(resumed.train(2).values(), run.train(2).values())


def test_a_checkpoint_from_before_the_first_step_takes_back_all(tmp_path):
    run = Resumable(devices="cpu:2")
    start = run.values()
    run.step.save(tmp_path)
    expected = run.train(2).values()
    kept = run.model.state_dict()
    run.step.load(tmp_path)
    assert run.step.steps == 0 and not run.optimizer.state
    assert_equal(kept["first.weight"], start["first.weight"])
    assert_equal(run.values(), start)
    assert_equal(run.train(2).values(), expected)


def test_discard_goes_back_to_a_load_and_not_to_a_save(tmp_path):
    run = Resumable().train(1)
    first = run.values()
    run.train(1).step.save(tmp_path)
    run.step.discard()
    assert_equal(run.values(), first)
    second = run.train(1).values()
    run.train(1).step.load(tmp_path)
    run.train(2).step.discard()
    assert run.step.steps == 2
    assert_equal(run.values(), second)


def test_the_scripts_own_changes_are_saved(tmp_path):
    run = Resumable(devices="cpu:2").train(2)
    run.model.first.bias.data.add_(1)
    run.optimizer.state[run.model.scale]["exp_avg"].zero_()
    run.model.conv.weight.requires_grad_(False)
    del run.optimizer.state[run.model.conv.weight]
    run.step.save(tmp_path)
    resumed = Resumable(1)
    resumed.step.load(tmp_path)
    assert_equal(resumed.values(), run.values())


def test_a_layer_that_no_program_trains_yet_is_loaded(tmp_path):
    def unfreeze(run):
        run.optimizer.add_param_group({"params": list(run.model.frozen.requires_grad_().parameters())})
        return run

    run = unfreeze(Resumable(devices="cpu:2").train(2)).train(1)
    run.step.save(tmp_path / "first")
    resumed = Resumable(1, devices="cpu:3", strategy="fsdp")
    with pytest.raises(soybean.InputError, match=r"frozen\.bias\.exp_avg, which the model and the optimizer lack"):
        resumed.step.load(tmp_path / "first")
    unfreeze(resumed).step.load(tmp_path / "first")
    resumed.step.save(tmp_path / "second", wait=True)
    assert_equal(load_file(tmp_path / "second" / MAIN), load_file(tmp_path / "first" / MAIN))
    assert_agree(resumed.train(2).values(), run.train(2).values())


def test_a_step_whose_engine_is_gone_saves_and_loads(tmp_path):
    run, resumed = Resumable().train(2), Resumable(1).train(1)
    for each in (run, resumed):
        each.step._trainer.catalogue.is_outdated = True
        each.step._trainer.follow_model()
    run.step.save(tmp_path)
    resumed.step.load(tmp_path)
    assert_equal(resumed.train(2).values(), run.train(2).values())


def test_buffers_of_every_type_come_back(tmp_path):
    types = (torch.bool, torch.bfloat16, torch.float64, torch.complex64, torch.uint8, torch.int64, torch.float16)
    run, resumed = Resumable(), Resumable(1)
    for each, value in ((run, 1), (resumed, 0)):
        for number, dtype in enumerate(types):
            each.model.register_buffer(f"buffer{number}", torch.full((3, 3), value).tril().to(dtype).T)
        each.model.register_buffer("empty", torch.zeros(0, 2))
        each.model.register_buffer("mask", torch.tensor([value, -torch.inf]))
    run.step.save(tmp_path)
    resumed.step.load(tmp_path)
    assert_equal(resumed.values(), run.values())
    assert load_file(tmp_path / MAIN)["buffer2"].dtype == torch.float64


def test_a_checkpoint_that_does_not_suit_is_refused_and_nothing_is_lost(tmp_path):
    Resumable(width=13).train(1).step.save(tmp_path / "wider")
    Resumable(make_optimizer=sgd).train(1).step.save(tmp_path / "sgd")
    Resumable(make_optimizer=lambda model: adam(model.first)).train(1).step.save(tmp_path / "fewer", wait=True)
    whole = (tmp_path / "sgd" / MAIN).read_bytes()
    for name, content in {"cut": whole[:-1], "flipped": whole[:-1] + bytes([whole[-1] ^ 1])}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / MAIN).write_bytes(content)
    run = Resumable().train(2)
    causes = {
        "wider": r"first\.bias has shape \[13\], and not \[12\]",
        "sgd": "trained with SGD, and this optimizer is Adam",
        "fewer": r"has no conv\.weight",
        "cut": "damaged",
        "flipped": "checksum",
        "absent": "holds no checkpoint",
    }
    for name, cause in causes.items():
        with pytest.raises(soybean.InputError, match=cause):
            run.step.load(tmp_path / name)
    with pytest.raises(soybean.InputError, match="must be a path"):
        run.step.save(None)
    assert_equal(run.train(1).values(), Resumable().train(3).values())


def test_only_the_leftovers_of_checkpoints_are_removed(tmp_path):
    part = "checkpoint-0123456789abcdef-rank1.safetensors"
    users = {"notes.txt", "model.safetensors", "checkpoint-500", f"{part}.copy", f"{MAIN}.old.partial", "a.1.partial"}
    for name in (*users, part, f"{part}.12.partial", f"{MAIN}.12.partial"):
        (tmp_path / name).write_text(name)
    run = Resumable().train(1)
    run.step.save(tmp_path, wait=True)
    assert {path.name for path in tmp_path.iterdir()} == {*users, MAIN}

    shutil.copyfile(HERE.parent / "fixtures" / "checkpoint-v1" / MAIN, tmp_path / MAIN)
    with pytest.raises(soybean.InputError, match="left alone"):
        run.step.save(tmp_path)
    with pytest.raises(soybean.InputError, match="cannot make the folder"):
        run.step.save(tmp_path / "notes.txt")


def test_steps_go_on_during_a_write_and_saves_keep_their_order(tmp_path, monkeypatch):
    may_write, write = threading.Event(), _background._write
    monkeypatch.setattr(_background, "_write", lambda *given: may_write.wait(60) and write(*given))
    monkeypatch.chdir(tmp_path)
    run = Resumable(devices="cpu:2").train(1)
    run.step.save("first")
    run.train(2)
    os.chdir(tmp_path / "first")
    assert not Path(MAIN).exists()
    may_write.set()
    for _ in range(3):
        run.train(1).step.save(tmp_path / "later")
    run.step.load(tmp_path / "later")
    assert run.step.steps == 6
    run.step.load(tmp_path / "first")
    assert_equal(run.values(), Resumable(devices="cpu:2").train(1).values())


def test_a_failed_write_is_reported_once_and_leaves_the_last_checkpoint(tmp_path, capsys):
    run = Resumable().train(1)
    run.step.save(tmp_path, wait=True)
    whole = (tmp_path / MAIN).read_bytes()
    with full_disk():
        run.train(1).step.save(tmp_path)
    assert "was not written" in capsys.readouterr().err
    with pytest.raises(soybean.RunError, match=r"step 2 .* was not written.* too large"):
        run.step(*batch_of(2))
    assert run.train(1).step.steps == 3
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [whole]

    # The save that reports it is made all the same.
    with full_disk():
        run.step.save(tmp_path)
    with pytest.raises(soybean.RunError, match="step 3"):
        run.step.save(tmp_path, wait=True)
    run.model.scale.data.fill_(torch.nan)
    with pytest.raises(soybean.RunError, match="'scale' holds NaN"):
        run.step.save(tmp_path, wait=True)
    run.step.load(tmp_path)
    assert_equal(run.values(), Resumable().train(3).values())


def test_a_process_ends_only_after_its_last_write_and_fails_with_it(tmp_path):
    script = f"""
import atexit, time, resumable
from soybean import _background
write = _background._write
_background._write = lambda *given: time.sleep(0.5) or write(*given)
run = resumable.Resumable().train(1)
run.step.save({str(tmp_path / "last")!r})
run.model.scale.data.fill_(float("nan"))
run.step.save({str(tmp_path / "last")!r})
atexit.register(print, "the script's own handlers have run")
"""
    ended = run_script("-c", script)
    assert ended.returncode == 1 and "holds NaN" in ended.stderr and "have run" in ended.stdout, ended.stderr
    assert_equal(load_file(tmp_path / "last" / MAIN)["scale"], Resumable().train(1).values()["scale"])


def test_a_sync_in_one_process_fetches_the_optimizers_state_when_it_is_used():
    run = Resumable(devices="cpu:2").train(2)
    run.step.sync()
    run.model.state_dict()
    assert run.step._trainer.state.held["first.weight.exp_avg"].is_stale
    run.train(1).step.discard()
    assert_equal(run.own_values(), Resumable(devices="cpu:2").train(2).own_values())


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_ranks_save_load_and_fetch(tmp_path, launcher):
    assert run_python(HERE / "checkpoints_on_ranks.py", tmp_path, ranks=2, launcher=launcher).count("is through") == 2
    sizes = [sum(x.nbytes for x in load_file(path).values()) for path in (tmp_path / "last").iterdir()]
    assert len(sizes) == 2 and min(sizes) > sum(sizes) / 4
    alone = Resumable(1)
    alone.step.load(tmp_path / "last")
    assert_agree(alone.train(1).values(), Resumable().train(6).values())


def test_ranks_that_are_killed_during_a_save_leave_a_whole_checkpoint():
    ended = run_script("kill_saves.py", 4)
    assert ended.returncode == 0 and "4 kills resumed" in ended.stdout, ended.stderr
