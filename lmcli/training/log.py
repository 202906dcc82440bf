"""`metrics.jsonl`: a line for each logged step."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmcli.errors import LmcliError

METRICS_FILE = "metrics.jsonl"


class MetricsLog:
    """Appends after the first `size` bytes, so a resumed run drops the lines of the steps that it repeats."""

    def __init__(self, folder: Path, size: int):
        self.path = folder / METRICS_FILE
        # A file that is shorter than the checkpoint says may end in mid-line.
        self.size = self.path.read_bytes().rfind(b"\n", 0, size) + 1 if self.path.exists() else 0
        self._unwritten = b""

    def add(self, entry: dict[str, Any]) -> None:
        self._unwritten += json.dumps(entry).encode() + b"\n"
        with suppress(LmcliError):  # a full disk must not end the run: the lines wait for the next try
            self.flush(durably=False)

    def flush(self, durably: bool = True) -> None:
        try:
            with self.path.open("ab") as file:
                file.truncate(self.size)
                file.write(self._unwritten)
                if durably:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise LmcliError(f"cannot be written: {error.strerror}.", self.path) from error
        self.size += len(self._unwritten)
        self._unwritten = b""
