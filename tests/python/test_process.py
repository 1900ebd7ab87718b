"""A step among the process's signals, threads, forks and settings."""

import concurrent.futures
import copy
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset
from twins import Twins, assert_same_changes, classify, mlp, pytorch_step, sgd, values_of, vectors

import soybean
from soybean import _engine, _native


def adam(model):
    return optim.Adam(model.parameters(), 0.01, eps=0.01)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
def test_a_signal_is_handled_once_the_step_is_through(number, monkeypatch):
    twins, saved = Twins(mlp(), classify, batch := vectors(), adam), []

    def save(*given):
        saved.append(values_of(twins.model))
        raise KeyboardInterrupt

    before, feed = signal.signal(number, save), _engine.Engine.feed
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_engine.Engine, "feed", lambda *given: os.kill(os.getpid(), number) or feed(*given))
        twins.step(*batch)
    assert signal.signal(number, before) is save
    pytorch_step(twins.twin, twins.twins_optimizer, classify, batch)
    assert_same_changes(twins.start, saved[0], values_of(twins.twin))
    twins.train(vectors())
    twins.check()


def test_a_failed_step_leaves_the_model_as_at_the_last_sync(monkeypatch):
    twins = Twins(mlp(), classify, vectors(), adam)
    twins.train(vectors())
    twins.check()
    twins.step(*vectors())
    with monkeypatch.context() as patch, pytest.raises(soybean.RunError, match="as at the last sync"):
        # A worker then fails to load its input.
        patch.setattr(_engine.Engine, "feed", lambda self, variant, inputs, settings: _native.Feed({}, [], settings))
        twins.step(*vectors())
    twins.check()
    twins.train(vectors())
    twins.check()


def test_another_thread_reads_only_what_whole_steps_leave():
    model, x = nn.Linear(500, 500, bias=False), torch.ones(4, 500)
    nn.init.zeros_(model.weight)
    step = soybean.parallelize(model, optim.SGD(model.parameters(), 1), lambda m, x: m(x).sum(), x, devices="cpu:2")
    is_over = threading.Event()

    def watch():
        reads = 0
        while not is_over.is_set():
            copy.deepcopy(model).weight.sum()
            reads += 1
        return reads

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        watcher = pool.submit(watch)
        try:
            losses = list(pool.map(step, [x] * 40))
        finally:
            is_over.set()
    assert watcher.result() > 0
    assert sorted(losses) == [-4e6 * i for i in reversed(range(40))]
    assert torch.equal(model.weight, torch.full((500, 500), -160.0))


def test_a_forked_process_reads_the_model_and_is_refused_a_step():
    twins = Twins(mlp(), classify, vectors())
    twins.train(*DataLoader(TensorDataset(*vectors(24)), 8, num_workers=2, multiprocessing_context="fork"))

    def child():
        assert twins.model[2].bias.tolist() == pytest.approx(twins.twin[2].bias.tolist())
        with pytest.raises(soybean.InputError, match="forked"):
            twins.step(*vectors())
        del twins.step

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(60)
    assert process.exitcode == 0
    twins.train(vectors())
    twins.check()


def test_a_step_leaves_pytorchs_settings_alone():
    def settings():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        return torch.get_num_threads(), modes, os.sched_getaffinity(0), (torch.tensor(1e-40) * 2).item()

    before, model = settings(), mlp()
    step = soybean.parallelize(model, sgd(model), classify, vectors(), threads=1, devices="cpu:2")
    step(*vectors()), step.verify(*vectors()), step.evaluate(*vectors()), step.sync()
    assert settings() == before


def test_a_launcher_that_cannot_be_joined_is_an_error():
    script = """
import os, soybean, pytest
with pytest.raises(soybean.InputError, match="WORLD_SIZE is 2, and RANK is 2"): soybean.rank()
os.environ["RANK"] = "1"
assert (soybean.rank(), soybean.ranks()) == (1, 2)
with pytest.raises(soybean.InputError, match="WORLD_SIZE is 2, but MASTER_ADDR"): soybean._native.set_timeout(1)
os.environ["SOYBEAN_ALONE"] = "1"
assert (soybean.rank(), soybean.ranks()) == (0, 1)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"WORLD_SIZE": "2", "RANK": "2"}, check=True)
