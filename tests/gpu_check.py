"""`make gpu-check`: checks on a GPU, then the speed table and the sweep of tile settings.

Each part has a process and a time limit of its own, since a fault on a GPU spoils every later call of its process.
It needs no network, no install and no pytest. `--device cpu --precision bf16` rehearses it at toy sizes.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

# Where each part's checks come from, and its seconds. What a part leaves over goes to the next, so the early ones,
# which find every cache cold, get plenty. These sets each end within ten minutes:
# kernels stages step; biases; bert gpt2; attention tiles.
PARTS = {
    "kernels": ("tests.gpu.checks:kernel_checks", 200),
    "stages": ("tests.gpu.checks:stage_checks", 150),
    "step": ("tests.gpu.step_checks:step_checks", 230),
    "biases": ("tests.gpu.bias_checks:bias_checks", 570),
    "attention": ("tests.benchmarks.gpu.attention:attention_rows", 130),
    "bert": ("tests.benchmarks.gpu.steps:bert_rows", 370),
    "gpt2": ("tests.benchmarks.gpu.steps:gpt2_rows", 210),
    "tiles": ("tests.benchmarks.gpu.tile_sweep:sweep", 450),
}
AIMS = {
    "attention-512": ("attention at length 512, against the best of flash and cuDNN", "1.0x"),
    "attention-1024": ("attention at length 1,024, against the same", "1.0x"),
    "attention-sst2": ("attention with dropout on lengths like SST-2's, against PyTorch's best", "1.5x"),
    "attention-wnut17": ("attention with dropout on lengths like wnut17's, against the same", "1.5x"),
    "bert-eager": ("BERT-base MLM, compiled, against transformers eager", "2x"),
    "bert-compiled": ("BERT-base MLM, compiled, against transformers compiled", "1.3x"),
    "bert-both-eager": ("BERT-base MLM, eager, against transformers eager", "none"),
    "gpt2": ("GPT-2 124M at context 1,024, compiled", "470,000 tokens/s"),
}


def run_checks(checks, record):
    """Run each (name, check), whatever becomes of the others. `record` is told what failed and what was measured."""
    from tests.gpu.bench import Figure, Skipped

    for name, check in checks:
        began = time.monotonic()
        try:
            outcome = check()
        except Skipped as reason:
            print(f"skip  {name}: {reason}", flush=True)
        except Exception:
            print(f"FAIL  {name}\n{traceback.format_exc(limit=-4)}", flush=True)
            record({"failed": name})
        else:
            print(f"ok    {name} [{time.monotonic() - began:.0f} s]: {outcome}", flush=True)
            if isinstance(outcome, Figure):
                record({"row": outcome.row, "text": outcome.text})


def work(options):
    """One part, in its own process."""
    import torch

    from lmcli.errors import InputError
    from lmcli.runtime.device import choose_hardware, require_working
    from tests.gpu.bench import Bench, Skipped

    (part,), folder = options.parts, Path(options.inside)

    def record(entry):
        with (folder / "outcomes.jsonl").open("a") as file:
            print(json.dumps(entry), file=file)

    try:
        hardware = choose_hardware(options.device, options.precision)
        require_working(hardware.device)
    except InputError as error:
        return record({"refused": str(error)})
    print(f"== {part}: {hardware}, {hardware.precision}, torch {torch.__version__}", flush=True)
    module, function = PARTS[part][0].split(":")
    try:
        run_checks(getattr(importlib.import_module(module), function)(Bench(hardware, folder, options.ends_at)), record)
    except Skipped as reason:
        print(f"skip  {part}: {reason}")
    return None


def run_part(part, seconds, options, scratch):
    """What the part recorded, and a failure if it crashed or ran out of time."""
    (folder := scratch / part).mkdir()
    command = [sys.executable, "-u", "-m", "tests.gpu_check", part, "--inside", str(folder)]
    command += ["--device", options.device, "--precision", options.precision, "--ends-at", str(time.time() + seconds)]
    environment = os.environ | {"LMCLI_DIR": str(folder / "runs"), "LMCLI_CACHE": str(scratch / "cache")}
    process = subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, process_group=0)
    try:
        fault = (status := process.wait(seconds)) and f"ended with status {status}"
    except subprocess.TimeoutExpired:
        fault = f"was stopped after {seconds} s; --seconds gives it more"
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # and the compiler's workers with it
        process.wait()
    outcomes = folder / "outcomes.jsonl"
    entries = list(map(json.loads, outcomes.read_text().splitlines())) if outcomes.exists() else []
    if fault:
        print(f"FAIL  {part} {fault}", flush=True)
    return entries + [{"failed": f"{part} {fault}"}] * bool(fault)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--seconds", type=int, help="the time limit of each part")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    parser.add_argument("--ends-at", type=float, help=argparse.SUPPRESS)
    options, entries = parser.parse_args(arguments), []
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    if options.inside:
        return work(options)
    with tempfile.TemporaryDirectory() as scratch:
        deadline = time.monotonic()
        for part in dict.fromkeys(options.parts or PARTS):
            deadline += PARTS[part][1]
            entries += run_part(part, options.seconds or round(deadline - time.monotonic()), options, Path(scratch))
            if entries and "refused" in entries[-1]:
                return f"gpu-check needs a GPU: {entries[-1]['refused']}"
    if figures := {entry["row"]: entry["text"] for entry in entries if "row" in entry}:
        here = "here" if options.device.startswith("cuda") else "a rehearsal at toy sizes, which means nothing"
        print(f"\n| work | aim on an H100 | {here} |\n|---|---|---|")
        for row, (title, aim) in AIMS.items():
            print(f"| {title} | {aim} | {figures.get(row, 'not measured')} |")
    failed = [entry["failed"] for entry in entries if "failed" in entry]
    return f"Not passed: {'; '.join(failed)}" if failed else None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that a running part is stopped too
    sys.exit(main())
