"""What is particular to ranks that meet through a store and talk over Gloo."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist
from launch import run_without_agent
from lose_a_machine import lose_a_machine
from resumable import Resumable, assert_agree

import soybean
from soybean._rendezvous import Meeting, Member, roll_call

SCENES = Path(__file__).with_name("on_gloo.py")


def test_gloo_carries_the_planned_bytes_beside_the_scripts_own_group(tmp_path, monkeypatch):
    # This allocator aborts if the engine's threads make a Python object without the GIL.
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    ranks = run_without_agent(SCENES, "beside_the_scripts_group", tmp_path, ranks=2)
    assert [status for status, _ in ranks] == [0, 0], ranks
    alone = Resumable(1)
    alone.step.load(tmp_path)
    assert_agree(alone.values(), Resumable().train(2).values())


def test_a_rank_is_told_that_another_has_ended(tmp_path):
    ranks = run_without_agent(SCENES, "ending_early", tmp_path, ranks=2)
    assert [status for status, _ in ranks] == [0, 0], ranks


def test_the_others_name_a_rank_that_was_killed(tmp_path):
    ranks = run_without_agent(SCENES, "killed", tmp_path, ranks=3)
    assert [status for status, _ in ranks] == [1, -signal.SIGKILL, 1], ranks
    for _, output in ranks[::2]:
        assert re.search(r"RunError: .*lost rank 1 on \S+: its process has ended", output), output
        assert float(re.search(r"stopped after (\S+) s", output)[1]) < 5


def test_the_job_goes_on_without_a_lost_agent(tmp_path):
    assert lose_a_machine(tmp_path, has_namespaces=False) < 30


def member(nonce, host="a", address="10.0.0.1", store_address="10.0.0.1"):
    return Member(host, address, store_address, nonce)


def test_a_restarted_job_takes_nothing_from_the_last_ones_keys():
    store = dist.HashStore()
    for start in ("first", "second"):
        members = [member(f"{start} {rank}") for rank in range(3)]
        with ThreadPoolExecutor(3) as pool:
            others = [pool.submit(roll_call, store, members[rank], rank, 3, 60) for rank in (1, 2)]
            with pytest.raises(TimeoutError):
                others[0].result(0.1)
            meetings = [roll_call(store, members[0], 0, 3, 60), *(other.result() for other in others)]
        assert all(meeting.members == members and not meeting.store.check(["key"]) for meeting in meetings)
        meetings[0].store.set("key", start)
        assert meetings[2].store.get("key") == start.encode()


def test_ranks_that_do_not_come_are_named():
    store = dist.HashStore()
    for rank, missing in [(1, "0"), (0, "1, 2"), (1, "2")]:
        with pytest.raises(soybean.RunError, match=f"waiting for rank {missing} to start"):
            roll_call(store, member(str(rank)), rank, 3, 0.05)


def test_a_rank_beside_the_store_takes_the_address_at_which_others_reach_that():
    local, remote = member("", "a", "127.0.0.1", "127.0.1.1"), member("", "b", "10.0.0.2")
    meeting = Meeting(dist.HashStore(), [local, local, remote, member("", "b", "10.0.0.3")])
    assert list(map(meeting.address_of, range(4))) == ["10.0.0.1", "10.0.0.1", "10.0.0.2", "10.0.0.3"]
    assert meeting.hosts() == ["a", "a", "b (10.0.0.2)", "b (10.0.0.3)"]
    assert Meeting(dist.HashStore(), [local, local]).address_of(1) == "127.0.0.1"
