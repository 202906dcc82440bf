"""Call a function of the tests on several CPU ranks, so that many runs share one start of the processes."""

import importlib
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from lmcli.runtime.ranks import RENDEZVOUS_FILE, joined
from tests.runtime.processes import HANG_SECONDS, environment, started, wait_until


def on_ranks(count, folder, function, *arguments):
    """Each rank's result of `function(folder, *arguments)`, as JSON carries them."""
    (folder := Path(folder)).mkdir(exist_ok=True)
    command = [sys.executable, "-m", __name__, function.__module__, function.__name__, folder]
    shared = {"WORLD_SIZE": str(count), RENDEZVOUS_FILE: str(folder / "rendezvous")}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with ExitStack() as stack:
        ranks = []
        for index in map(str, range(count)):
            own = environment(RANK=index, LOCAL_RANK=index, **shared)
            log = stack.enter_context((folder / f"rank-{index}.txt").open("w"))
            words = [*command, json.dumps(arguments, default=str)]
            ranks.append(stack.enter_context(started(words, env=own, stderr=log, stdin=subprocess.DEVNULL)))
        wait_until(lambda: any(rank.poll() is not None for rank in ranks))
        printed = [rank.communicate(timeout=HANG_SECONDS)[0] for rank in ranks]
    said = "\n".join(path.read_text() for path in sorted(folder.glob("rank-*.txt")))
    assert [rank.returncode for rank in ranks] == [0] * count, said
    assert "Warning" not in said, said
    return list(map(json.loads, printed))


if __name__ == "__main__":
    module, name, folder, arguments = sys.argv[1:]
    with joined(torch.device("cpu")):
        print(json.dumps(getattr(importlib.import_module(module), name)(Path(folder), *json.loads(arguments))))
