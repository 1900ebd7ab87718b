"""Starts the programs under Open MPI's or MPICH's launcher, on loopback, and finds and signals a job's ranks."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from contextlib import suppress
from functools import cache
from pathlib import Path

from support import PROGRAMS, TIMEOUT_SECONDS, ProgramTest

MPIRUN = shutil.which(os.environ.get("SOYBEAN_MPIRUN", "mpirun"))
RANK_VARIABLE = re.compile(rb"(?:^|\0)(?:OMPI_COMM_WORLD_RANK|PMI_RANK)=(\d+)")
MPICH_OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self"}
MPICH_ON_LOOPBACK = {"HYDRA_IFACE": "lo", "FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "lo"}


@cache
def devices():
    return json.loads(subprocess.check_output([PROGRAMS / "soybean", "devices", "--json"]))


@cache
def is_open_mpi():
    return bool(re.search(r"(?i)open.mpi", subprocess.check_output([MPIRUN, "--version"], text=True)))


def launcher(tcp, binding):
    """The start of the command, and its environment. Without `tcp`, ranks on one machine share memory."""
    words = [MPIRUN, "--bind-to", binding]
    if not is_open_mpi():
        return words, os.environ | MPICH_ON_LOOPBACK | (MPICH_OVER_TCP if tcp else {})
    words += ["--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1"]
    words += ["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]
    return [*words, *(["--mca", "btl", "tcp,self"] if tcp else [])], os.environ


def process_status(pid):
    """The fields of /proc/PID/stat after the program's name: the state, the parent's id, and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def descendants(ancestor):
    children = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            children.setdefault(int(process_status(folder.name)[1]), []).append(int(folder.name))
    family = [ancestor]
    for pid in family:
        family += children.get(pid, [])
    return family[1:]


def wait_until(condition, what, seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up after {seconds} s waiting for {what}")
        time.sleep(0.02)


class Rank:
    """A rank's process, known by its start time too, so that no signal goes to a later process with its id."""

    START_TIME = 19

    def __init__(self, pid):
        self.pid, self.started = pid, process_status(pid)[self.START_TIME]

    def signal(self, number):
        if self.has_ended():
            raise ProcessLookupError(self.pid)
        os.kill(self.pid, number)

    def has_ended(self):
        try:
            status = process_status(self.pid)
        except OSError:
            return True
        return status[0] in "ZX" or status[self.START_TIME] != self.started

    def cpu_seconds(self):
        user, system = process_status(self.pid)[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Job:
    """A launcher that is running. Leaving its `with` block ends it and its ranks."""

    def __init__(self, command, environment, folder):
        self.command, self.found = command, {}
        self.files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self.files[0], "stderr": self.files[1]}
        self.process = subprocess.Popen(command, cwd=folder, env=environment, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for rank in self.ranks().values():
            with suppress(ProcessLookupError):
                rank.signal(signal.SIGKILL)
        try:
            self.process.wait(10)  # the launcher removes its shared memory files as it goes
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        for file in self.files:
            file.close()

    def ranks(self):
        """Those that have started, by number."""
        for pid in descendants(self.process.pid) if self.process.poll() is None else []:
            with suppress(OSError):
                number = RANK_VARIABLE.search(Path(f"/proc/{pid}/environ").read_bytes())
                if number and int(number[1]) not in self.found:
                    self.found[int(number[1])] = Rank(pid)
        return self.found

    def output(self):
        """Standard output and standard error so far."""
        return [os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace") for file in self.files]

    def wait(self, seconds=TIMEOUT_SECONDS):
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{self.command} still ran after {seconds} s\n{''.join(self.output())}") from None
        return subprocess.CompletedProcess(self.command, self.process.returncode, *self.output())


def messages(result, kind):
    """The lines of one kind, "error" or "warning", without what the launcher adds."""
    return re.findall(rf"(?m)^{kind}: .*", result.stderr)


class MpiTest(ProgramTest):
    @classmethod
    def setUpClass(cls):
        if not devices().get("mpi", {}).get("built"):
            raise unittest.SkipTest("this build has no MPI")
        if not MPIRUN:
            raise unittest.SkipTest("there is no mpirun")

    def start(self, *arguments_of_ranks, tcp=False, binding="none", wrapper=()):
        """Starts a rank for each list of soybean's arguments. `wrapper` is a command that runs the launcher."""
        words, environment = launcher(tcp, binding)
        for rank, arguments in enumerate(arguments_of_ranks):
            words += [*([":"] if rank else []), "-np", 1, PROGRAMS / "soybean", *arguments]
        return self.enterContext(Job([str(word) for word in (*wrapper, *words)], environment, self.folder))

    def finish(self, job, status=0):
        result = job.wait()
        self.assertEqual(result.returncode, status, f"{result.args}\n{result.stdout}{result.stderr}")
        return result

    def mpirun(self, *arguments, ranks=2, workers=1, status=0, **options):
        """Runs one command on every rank."""
        return self.finish(self.start(*[[*arguments, "--devices", f"cpu:{workers}"]] * ranks, **options), status)

    def mpi_json(self, *arguments, **options):
        """Fails if more than one rank prints."""
        return json.loads(self.mpirun(*arguments, "--json", **options).stdout)

    def start_training(self, *flags, ranks=2, out="run", **options):
        """Starts a run without an end in sight, and returns once it has logged a step."""
        train = ["train", "net.yaml", "--data", "synthetic", "--devices", "cpu:1", "--steps", 10**8, "--out", out]
        job = self.start(*[[*train, "--strategy", "data", *flags]] * ranks, **options)
        self.wait_for_steps(job, out)
        self.assertEqual(sorted(job.ranks()), list(range(ranks)))
        return job

    def wait_for_steps(self, job, out="run"):
        """Returns once the log of steps has grown."""
        log = self.folder / out / "metrics.jsonl"

        def size():
            return log.stat().st_size if log.exists() else 0

        before = size()
        wait_until(lambda: size() > before or job.process.poll() is not None, "a step")
        self.assertIsNone(job.process.poll(), "".join(job.output()))

    def only_error(self, result):
        errors = messages(result, "error")
        self.assertEqual(len(errors), 1, result.stderr)
        return errors[0]
