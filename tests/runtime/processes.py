"""Starting and watching the processes of a test. The limits only guard against a hang."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

HANG_SECONDS = 300
LMCLI = [sys.executable, "-m", "lmcli"]


def environment(**added):
    return os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])} | added


@contextmanager
def started(command, **options):
    defaults = {"env": environment(), "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **defaults | options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process=None, pause=0.02):
    """False if `process` ended first."""
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        if process is not None and process.poll() is not None:
            return False
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing happened for {HANG_SECONDS} s")
        time.sleep(pause)
    return True


def children_of(process):
    """Oldest first, which for a launcher is the order of its ranks."""
    listing = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    if listing.exists():
        return list(map(int, listing.read_text().split()))
    return sorted(map(int, subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True).stdout.split()))


def is_running(pid):
    """An orphan that nobody has reaped does not count."""
    status = Path(f"/proc/{pid}/stat")
    if Path("/proc/self").exists():
        try:
            return status.read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def steps_logged(folder):
    try:
        return (folder / "metrics.jsonl").read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0
