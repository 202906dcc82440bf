import io
import re
import sys

import pytest

from lmcli.cli.main import app

STYLE = re.compile(r"\x1b\[[\d;]*m")


class Screen(io.TextIOWrapper):
    def __init__(self):
        super().__init__(io.BytesIO(), "utf-8", newline="")

    def isatty(self):
        return True

    @property
    def raw(self):
        self.flush()
        return self.buffer.getvalue().decode()

    @property
    def text(self):
        return STYLE.sub("", self.raw)

    @property
    def rows(self):
        return [line.split() for line in self.text.splitlines()]


@pytest.fixture
def terminal(monkeypatch):
    """A function that puts a new 80-column screen in the place of stdout and stderr."""
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("COLUMNS", "80")

    def open_screen():
        screen = Screen()
        monkeypatch.setattr(sys, "stdout", screen)
        monkeypatch.setattr(sys, "stderr", screen)
        return screen

    return open_screen


@pytest.fixture
def on_terminal(terminal):
    """Run a command in this process, and return its screen."""

    def run(*arguments, status=0):
        screen = terminal()
        assert app(list(map(str, arguments)), standalone_mode=False) == status, screen.text
        return screen

    return run
