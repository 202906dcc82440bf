"""What pyproject.toml asks for: its floors, and whether public builds meet it on every supported platform."""

import argparse
import os
import re
import subprocess
import sys
import tomllib
from itertools import product
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
PLATFORMS = ("x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin")
OLDEST_MACOS = "14.0"  # that torch is built for
OLDEST_PYTHON, NEWER_PYTHON = "3.11", "3.13"


def floors(pyproject: Path = PYPROJECT) -> list[str]:
    """Each requirement that a user installs, pinned to the lowest version allowed."""
    project = tomllib.loads(pyproject.read_text())["project"]
    pins, extras = [], project["optional-dependencies"]
    for requirement in (
        project["dependencies"] + extras["corpus"] + extras["cluster"] + extras["onnx"] + extras["serve"]
    ):
        if not (found := re.match(r"([\w-]+)>=([\d.]+)", requirement)):
            raise ValueError(f"{requirement} has no floor")
        pins.append("==".join(found.groups()))
    return pins


def conflict(platform: str, python: str, pins: list[str]) -> str | None:
    """Why the extras cannot be installed together. If they can, so can any choice of them."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", str(PYPROJECT), "--all-extras"]
    command += ["--python-platform", platform, "--python-version", python, "--constraints", "-"]
    # A source archive would satisfy any platform. These two have nothing else, and are pure Python.
    command += ["--only-binary", ":all:", "--no-binary", "seqeval", "--no-binary", "rouge-score"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS}
    resolver = subprocess.run(command, input="\n".join(pins), env=environment, capture_output=True, text=True)
    return f"status {resolver.returncode}: {resolver.stderr}" if resolver.returncode else None


def resolve(torch: str) -> int:
    cases = [("floors", OLDEST_PYTHON, floors())]
    for python in (OLDEST_PYTHON, NEWER_PYTHON):
        cases += [(torch, python, [torch]), ("no pins", python, [])]
    failed = False
    for platform, (name, python, pins) in product(PLATFORMS, cases):
        failure = conflict(platform, python, pins)
        print(f"{'FAIL' if failure else 'ok  '}  {platform}, Python {python}, {name}", flush=True)
        if failure:
            print(failure)
            failed = True
    return int(failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("floors")
    commands.add_parser("resolve").add_argument("torch", help="the requirement that the Makefile installs")
    options = parser.parse_args()
    if options.command == "resolve":
        return resolve(options.torch)
    print(*floors())
    return 0


if __name__ == "__main__":
    sys.exit(main())
