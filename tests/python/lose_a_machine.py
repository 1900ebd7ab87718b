"""Two torchrun agents train as one job, and one is killed with its rank. The other must train again within 30 s, and
end with the weights of an unbroken run.

    python tests/python/lose_a_machine.py            # each agent in a network namespace of its own; needs root
    python tests/python/lose_a_machine.py --unplug   # its link goes down first, so the other hears nothing of it
    python tests/python/lose_a_machine.py --loopback
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from launch import TORCHRUN, free_port
from mpi_support import descendants, wait_until
from resumable import Resumable, assert_agree

import soybean

STEPS, KILLED_AFTER = 200, 7
ADDRESSES = ("10.0.0.1", "10.0.0.2")
RENDEZVOUS = "last_call_timeout=2,keep_alive_interval=2"
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"


def train(folder):
    """What each rank runs."""
    checkpoint = folder / "checkpoint"
    if soybean.ranks() == 1 and not checkpoint.exists():
        # The other agent is late, and both start again when it comes.
        signal.pause()
    run = Resumable(strategy="fsdp" if soybean.ranks() > 1 else "auto")
    if (checkpoint / "checkpoint.safetensors").exists():
        run.step.load(checkpoint)
    while run.step.steps < (STEPS if soybean.ranks() > 1 else 3 * KILLED_AFTER):
        print(f"step {run.train(1).step.steps} of {soybean.ranks()} ranks at {time.monotonic()}", flush=True)
        if run.step.steps == KILLED_AFTER - 2:
            run.step.save(checkpoint, wait=True)
        if run.step.steps >= KILLED_AFTER and soybean.ranks() > 1:
            time.sleep(0.1)
    torch.save(run.values(), folder / "trained.pt")


def ip(*words):
    subprocess.run([IP, *words], check=True)


@contextlib.contextmanager
def two_namespaces():
    """Yields their names. A veth pair joins them, and nothing else."""
    names = [f"soybean-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def kill(agent):
    if agent.poll() is None:
        for process in [agent.pid, *descendants(agent.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
    agent.wait()


def lose_a_machine(folder, has_namespaces, unplugs=False):
    """Returns the seconds from the kill to the next step."""
    logs = [folder / f"agent {number}.log" for number in range(2)]
    with contextlib.ExitStack() as stack:
        names = stack.enter_context(two_namespaces()) if has_namespaces else None
        addresses = ADDRESSES if names else ("127.0.0.1",) * 2
        endpoint, agents = f"{addresses[0]}:{free_port()}", []
        for number, log in enumerate(logs):
            command = [*([IP, "netns", "exec", names[number]] if names else []), *TORCHRUN]
            command += ["--nnodes=1:2", "--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"]
            command += [f"--rdzv-conf={RENDEZVOUS},is_host={int(number == 0)}", f"--local-addr={addresses[number]}"]
            output = stack.enter_context(log.open("w"))
            agents.append(subprocess.Popen([*command, __file__, "--train", folder], stdout=output, stderr=output))
            stack.callback(kill, agents[-1])

        def has_trained():
            return f"step {KILLED_AFTER} of 2 ranks" in logs[0].read_text() or agents[0].poll() is not None

        wait_until(has_trained, "the two agents to train", 120)
        killed = time.monotonic()
        if unplugs:
            ip("-n", names[1], "link", "set", "wire", "down")
        kill(agents[1])
        status = agents[0].wait(120)
    said = logs[0].read_text()
    assert status == 0 and re.search(r"lost rank \d on .*: its process has ended", said), said
    first, when = re.search(r"step (\d+) of 1 ranks at (\S+)", said).groups()
    assert int(first) == KILLED_AFTER - 1
    assert_agree(torch.load(folder / "trained.pt"), Resumable().train(3 * KILLED_AFTER).values())
    return float(when) - killed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--unplug", action="store_true")
    kinds.add_argument("--loopback", action="store_true")
    kinds.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(args.train)
    with tempfile.TemporaryDirectory() as folder:
        seconds = lose_a_machine(Path(folder), not args.loopback, args.unplug)
    print(f"the other agent trained again after {seconds:.1f} s, and ended with the unbroken run's weights")
    sys.exit(seconds > 30)


if __name__ == "__main__":
    main()
