"""lmcli beside its peers on the CPU: python -m tests.benchmarks [NAME...]. docs/performance.md has the methods."""

import argparse
import os
import platform
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from tests.benchmarks import (
    dedup,
    distilling,
    few_labels,
    finetuning,
    generation,
    growth,
    host,
    lora,
    precisions,
    prediction,
    pretraining,
    recipe,
    serving,
    steps,
    tokenizing,
    translation,
)
from tests.benchmarks.harness import MissingData

BENCHMARKS = {
    "mlm-step": steps.mlm_mini,
    "mlm-step-base": steps.mlm_base,
    "clm-step": steps.clm_mini,
    "lora-step": lora.run,
    "predict": prediction.dev_set,
    "loaded-call": prediction.single_calls,
    "first-answer": prediction.first_answer,
    "int8": precisions.classifying,
    "int8-ner": precisions.tagging,
    "int8-generate": precisions.generating,
    "distill": distilling.speed,
    "distill-gain": distilling.gain,
    "distill-unlabelled": distilling.gain_from_unlabelled_text,
    "serve": serving.throughput,
    "serve-overload": serving.overload,
    "generate": generation.run,
    "translate": translation.run,
    "int8-translate": translation.in_int8,
    "tokenize": tokenizing.run,
    "host-masks": host.masks,
    "host-predict": host.predictions,
    "host-sampling": host.sampling,
    "dedup": dedup.run,
    "dedup-recall": dedup.recall,
    "finetune": finetuning.run,
    "finetune-glue": finetuning.glue,
    "few-labels": few_labels.intents,
    "all-labels": few_labels.all_intents,
    "wrong-labels": few_labels.wrong_labels,
    "documents": few_labels.documents,
    "growth": growth.run,
    "clm-race": pretraining.clm_race,
    "mlm-race": pretraining.mlm_race,
    "clm-recipe": partial(recipe.race, "clm"),
    "mlm-recipe": partial(recipe.race, "mlm"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of {', '.join(BENCHMARKS)}. Default: all.")
    parser.add_argument("--repeats", type=int, help="Turns for each contestant of the short benchmarks.")
    parser.add_argument("--seconds", type=float, default=600, help="The length of a pretraining race.")
    parser.add_argument("--vocab", type=int, default=30_000, help="The vocabulary of clm-recipe and mlm-recipe.")
    parser.add_argument("--serve-seconds", type=float, default=300, help="The length of serve-overload.")
    parser.add_argument("--peer-lr", type=float, help="To tune the peer of finetune or of a race.")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep the models that are trained, in a new folder.")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "tokenizers"))
    print(f"{os.cpu_count()} cores, {platform.machine()}; {libraries}. Columns: median time, peak memory, ratio.")
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (options.keep or Path(temporary)).absolute() / name
            folder.mkdir(parents=True)
            os.environ["LMCLI_DIR"] = str(folder / "runs")
            try:
                BENCHMARKS[name](folder, options)
            except MissingData as reason:
                print(f"\n{name} is skipped: {reason}.")


if __name__ == "__main__":
    main()
