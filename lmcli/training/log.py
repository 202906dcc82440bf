"""`metrics.jsonl`: a line for each logged step."""

import json
from pathlib import Path
from typing import Any

METRICS_FILE = "metrics.jsonl"


class MetricsLog:
    """Appends after the first `size` bytes, so a resumed run drops the lines of the steps that it repeats."""

    def __init__(self, folder: Path, size: int):
        self.path = folder / METRICS_FILE
        self.size = min(size, self.path.stat().st_size) if self.path.exists() else 0
        self._unwritten = b""

    def add(self, entry: dict[str, Any]) -> None:
        self._unwritten += json.dumps(entry).encode() + b"\n"
        try:
            with self.path.open("ab") as file:
                file.truncate(self.size)
                file.write(self._unwritten)
        except OSError:
            return  # a full disk must not end the run: the lines wait for the next try
        self.size += len(self._unwritten)
        self._unwritten = b""
