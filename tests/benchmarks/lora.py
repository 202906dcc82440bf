"""A LoRA step of SmolLM2 on instructions: equal weights, rank, targets and rows, no dropout, clipping and fused AdamW.

The loss is on the answers. Rows of like lengths share a batch, so peft pads little.
"""

import json
from functools import partial
from itertools import cycle

import numpy as np
import torch

from lmcli.data.tokenizer import Tokenizer
from lmcli.model.files.folder import load_network
from lmcli.model.lora import ALPHA, add_lora
from lmcli.store.hub import locate
from lmcli.tasks.base import Example
from tests.benchmarks import peers, steps
from tests.benchmarks.harness import OWN, data_path, quiet_transformers, show, take_turns

MODEL, RANK, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 16
# As in transformers' `group_by_length`, rows are sorted within runs of 50 batches.
_SORTED_BATCHES = 50


def batches(folder, path):
    tokenizer, rows, random = Tokenizer.load(folder), json.loads(path.read_text()), np.random.default_rng(0)
    asked = ("\n\n".join(filter(None, (row["instruction"], row["input"]))) + "\n\n" for row in rows)
    prompts, answers = (tokenizer.encode_ids(list(texts)) for texts in (asked, (row["output"] for row in rows)))

    def example(at):
        ids, start = np.array([*prompts[at], *answers[at], tokenizer.special.eos]), len(prompts[at])
        return Example(ids[:-1], np.arange(start - 1, len(ids) - 1), targets=ids[start:])

    ordered = sorted(map(example, random.permutation(len(rows))[: _SORTED_BATCHES * BATCH]), key=len)
    return cycle([ordered[at * BATCH : (at + 1) * BATCH] for at in random.permutation(_SORTED_BATCHES)])


def own_step(folder, path):
    network = load_network(folder)
    add_lora(network, RANK, 0, torch.float32)
    return steps.own_turns(network, batches(folder, path))


def peer_step(folder, path):
    import peft

    kind = quiet_transformers().AutoModelForCausalLM
    model = kind.from_pretrained(folder, attn_implementation="sdpa", dtype=torch.float32, use_cache=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    step = peers.stepper(peft.get_peft_model(model, config), steps.WEIGHT_DECAY, steps.BETA2)
    upcoming = batches(folder, path)
    return lambda: step(next(upcoming), steps.LR)


def run(folder, options):
    path = data_path("instructions-1100/instruction-data.json")
    given = locate(MODEL), path
    contestants = {"peft": partial(peer_step, *given), OWN: partial(own_step, *given)}
    results = take_turns(contestants, options.repeats or 11, warm_ups=2)
    title = f"LoRA step: {MODEL}, rank {RANK} on every projection, {BATCH} instructions"
    show(title, results, lambda loss: f"last loss {loss:.2f}")
