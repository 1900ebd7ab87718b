"""A real slow link on one machine: the loopback of a private network namespace, behind the kernel's token bucket."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

UNITS = {"gbit": 1e9, "mbit": 1e6, "kbit": 1e3}
# Holds the id of the process that is about to run unshare, which exec keeps.
ENTERED = "SOYBEAN_NAMESPACE_OF"

Rate = float | None  # bits per second that each rank may send; None is unlimited


def rate(text: str) -> Rate:
    if text == "unlimited":
        return None
    match = re.fullmatch(rf"(\d+\.?\d*)({'|'.join(UNITS)})", text)
    if not match or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected a rate such as 1gbit or 500mbit, or unlimited, found {text}")
    return float(match[1]) * UNITS[match[2]]


def describe(rate: Rate) -> str:
    if rate is None:
        return "unlimited"
    return f"{rate / 1e9:g} Gbit/s" if rate >= 1e9 else f"{rate / 1e6:g} Mbit/s"


def bytes_sent() -> int:
    """The kernel's count for this namespace's loopback, with the packets' headers."""
    counters = re.search(r"^ *lo:(.*)", Path("/proc/net/dev").read_text(), re.MULTILINE)
    return int(counters[1].split()[8]) if counters else 0


def find_tool(name: str, package: str) -> str:
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    return path or sys.exit(f"cannot find {name}; install the package {package}")


def call(*command: str, advice: str = "") -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}{shlex.join(command)} exited with status {result.returncode}{advice}")


class PrivateLoopback:
    """Making one starts this program again in a new network namespace, so no other program's link is touched."""

    def __init__(self) -> None:
        self.tc, ip = find_tool("tc", "iproute2"), find_tool("ip", "iproute2")
        self.limited = False
        if os.environ.pop(ENTERED, None) != str(os.getpid()):
            unshare = [find_tool("unshare", "util-linux"), "--net", *(["--map-root-user"] if os.geteuid() else [])]
            call(*unshare, "true", advice="; run as root, or allow user namespaces (in a container, CAP_SYS_ADMIN)")
            arguments = [*unshare, sys.executable, *sys.orig_argv[1:]]
            os.execve(unshare[0], arguments, {**os.environ, ENTERED: str(os.getpid())})
        call(ip, "link", "set", "lo", "up")

    def limit(self, rate: Rate, ranks: int) -> None:
        """All ranks draw on one bucket, so each gets `rate` while all send, and more while another is silent."""
        if rate is not None:
            bucket = ["tbf", "rate", f"{rate * ranks:.0f}bit", "burst", "512kb", "latency", "100ms"]
            call(self.tc, "qdisc", "replace", "dev", "lo", "root", *bucket, advice="; the kernel needs sch_tbf")
        elif self.limited:
            call(self.tc, "qdisc", "delete", "dev", "lo", "root")
        self.limited = rate is not None
