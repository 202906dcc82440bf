"""Events on stderr: a live bar on a terminal, plain lines elsewhere."""

import sys
import threading
import time
from contextlib import suppress
from typing import Any

from lmcli.events import Event, Progress

_SECONDS_BETWEEN_LINES = 20.0


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"


def _amount(value: float, unit: str) -> str:
    return _clock(value) if unit == "seconds" else f"{value / 1e6:,.1f}" if unit == "bytes" else f"{value:,.0f}"


def describe(progress: Progress) -> str:
    amounts = "/".join(_amount(value, progress.unit) for value in (progress.done, progress.total) if value is not None)
    unit = {"seconds": "", "bytes": "MB"}.get(progress.unit, progress.unit)
    parts = [f"{amounts} {unit}".strip()]
    for name, value in progress.figures.items():
        if name == "seconds_left":
            parts.append(f"{_clock(value)} left")
        else:
            parts.append(f"{value:,.0f} {name}" if name.endswith("/s") else f"{name} {value:.4g}")
    return ", ".join(parts)


class Display:
    def __init__(self, quiet: bool, silent: bool = False):
        self._quiet, self._silent = quiet or silent, silent
        self._console: Any = None
        if sys.stderr.isatty():
            from rich.console import Console

            self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bar: Any = None
        self._activity = ""
        self._last_line_at = time.monotonic()
        self._lock = threading.RLock()  # a reader thread reports too

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Progress):
                if not self._quiet:
                    self._progress(event)
            elif event.is_warning and not self._silent:
                self._line(f"warning: {event.text}", "yellow")
            elif not self._quiet:
                self._line(event.text, None)

    def error(self, text: str, is_failure: bool) -> None:
        self._line(f"error: {text}" if is_failure else text, "bold red" if is_failure else "yellow")

    def _line(self, text: str, style: str | None) -> None:
        # A closed log is no reason to lose a run.
        with suppress(OSError):
            if self._console is None:
                print(text, file=sys.stderr, flush=True)
            else:
                self._console.print(text, style=style, soft_wrap=True)

    def _progress(self, progress: Progress) -> None:
        if self._console is None:
            if time.monotonic() - self._last_line_at >= _SECONDS_BETWEEN_LINES:
                self._last_line_at = time.monotonic()
                self._line(f"{progress.activity}: {describe(progress)}", None)
            return
        if progress.finished or progress.activity != self._activity:
            self.end_progress()
        if progress.finished:
            return
        if self._bar is None:
            self._start_bar(progress.activity)
        self._bar.update(
            self._bar.task_ids[0], completed=progress.done, total=progress.total, detail=describe(progress)
        )

    def _start_bar(self, activity: str) -> None:
        from rich.progress import BarColumn, TextColumn
        from rich.progress import Progress as Bar

        texts = [TextColumn(template, markup=False) for template in ("{task.description}", "{task.fields[detail]}")]
        self._bar = Bar(
            texts[0],
            BarColumn(20),
            texts[1],
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._bar.add_task(activity, total=None, detail="")
        self._bar.start()
        self._activity = activity

    def end_progress(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.stop()
                self._bar = None
