"""One rank of a job that `runtime.launcher` started: run the stage, and answer in JSON lines."""

import json
import os
import signal
import threading
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.errors import LmcliError, describe
from lmcli.runtime.invocation import RANK_JOB, command_words, from_name
from lmcli.runtime.signals import exit_with_parent


def main() -> int:
    job_file, pipe, launcher = os.environ.pop(RANK_JOB).rsplit(" ", 2)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    exit_with_parent(int(launcher))
    # Only now, since torch takes seconds to import, and a Ctrl-C meanwhile would print a traceback.
    from lmcli.runtime import wire
    from lmcli.runtime.ranks import is_lost_contact

    job = json.loads(Path(job_file).read_text(), object_hook=from_name)
    command_words.set(job["words"])
    is_leader = os.environ["RANK"] == "0"
    answers = os.fdopen(int(pipe), "w", buffering=1, closefd=False)
    sending = threading.Lock()  # a reader thread reports too

    def send(**message: Any) -> None:
        with sending:
            answers.write(wire.dumps(message).decode() + "\n")

    def relay(event: events.Event) -> None:
        if is_leader:
            send(**{"message" if isinstance(event, events.Message) else "progress": asdict(event)})

    try:
        with events.listening(relay):
            work, *arguments = job["call"]
            for result in work(*arguments):
                if is_leader:
                    send(result=result)
    except LmcliError as error:
        send(error=describe(error), bystander=is_lost_contact(error))
        return error.exit_status
    except Exception as error:
        if "--debug" in job["words"]:
            traceback.print_exc()
        send(crash=f"failed with {type(error).__name__}: {error}", bystander=is_lost_contact(error))
        return 1
    return 0


if __name__ == "__main__":
    # Everything is written by now, and an orderly shutdown can hang on a process group with a dead peer.
    os._exit(main())
