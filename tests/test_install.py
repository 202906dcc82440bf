"""Each way of installing gives a working command outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("way", ["wheel", *(pytest.param(way, marks=pytest.mark.slow) for way in ("folder", "git"))])
def test_an_installed_copy_works(way, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(CHECKOUT / "lmcli", source / "lmcli", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    target = {"wheel": next(tmp_path.glob("*.whl"), None), "folder": source, "git": f"git+file://{CHECKOUT}"}[way]
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        target,
    )

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import lmcli; print(lmcli.__file__)", **outside).startswith(str(site))
    modules = [{path.relative_to(root) for path in root.glob("lmcli/**/*.py")} for root in (site, CHECKOUT)]
    assert modules[0] == modules[1]
    run(site / "bin/lmcli", "sample", **outside)
    assert json.loads(run(site / "bin/lmcli", "tokenize-train", "corpus.txt", **outside))["vocab_size"] > 1000
