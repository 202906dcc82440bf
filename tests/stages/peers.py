"""A fine-tuned folder in transformers, and one answer from lmcli to compare with it."""

import json
import shutil
from pathlib import Path

import transformers

import lmcli

QUICK = {"steps": 50, "batch": 16, "lr": 3e-3, "eval_every": 50}


def tuned(task, data, model, **options):
    return Path(lmcli.finetune(task, data, model=model, **QUICK | options)["path"])


def answer(model, text, **options):
    (record,) = lmcli.predict(model=model, text=text, **options)
    return record["prediction"]


def loaded(folder, kind):
    """The folder's model as `AutoModel{kind}`, with no weight missing, and its tokenizer."""
    model, loading = getattr(transformers, f"AutoModel{kind}").from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def peer(folder, head):
    """A function from texts, padded as one batch, to the model's output."""
    model, tokenizer = loaded(folder, f"For{head}")

    def run(*texts):
        inputs = tokenizer(*texts, return_tensors="pt", padding=True)
        shaped = {name: ids[None] if head == "MultipleChoice" else ids for name, ids in inputs.items()}
        return model.requires_grad_(False)(**shaped)

    return run


def as_published(folder, copy):
    """With nothing but what transformers stores."""
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("lmcli.json"))


def settings_of(folder):
    return json.loads((folder / "lmcli.json").read_text())["settings"]
