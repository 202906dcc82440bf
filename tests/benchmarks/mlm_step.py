"""One paper-recipe MLM step, lmcli against transformers: python -m tests.benchmarks.mlm_step

Both start from the same weights and take the same batches in turn, with dropout 0.1, gradient clipping and
fused AdamW. transformers uses SDPA, and no sequence is padded, so packing gains nothing here.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from lmcli.data.packing import pack
from lmcli.data.tokenizer import SpecialIds
from lmcli.kernels.backends import choose_attention
from lmcli.model.architectures import HEAD_SIZE, SIZES, new_config
from lmcli.model.folder import save_network
from lmcli.model.initialisation import new_network
from lmcli.runtime.device import choose_hardware, synchronize
from lmcli.runtime.ranks import Ranks
from lmcli.tasks.base import Example, joined_targets
from lmcli.training.gradients import Gradients, micro_batch_tokens
from lmcli.training.optimizers import Optimizers
from lmcli.training.plan import TrainingPlan

SPECIAL = SpecialIds(pad=0, unk=1, cls=2, sep=3, mask=4, bos=None, eos=None)
LR = 1e-4


class MaskedRows:
    def target_counts(self, examples):
        return [sum(len(example.targets) for example in examples)]

    def summed_losses(self, network, examples):
        return [network.lm_loss(network(pack(examples)), joined_targets(network, examples))]


def masked_batch(random, options):
    examples = []
    for ids in random.integers(5, options.vocab, (options.batch, options.length)):
        rows = np.sort(random.permutation(options.length)[: round(0.15 * options.length)])
        targets = ids[rows]
        ids[rows] = SPECIAL.mask
        examples.append(Example(ids, rows, targets=targets))
    return examples


def lmcli_step(network):
    capacity = micro_batch_tokens(network.config, network.device)
    settings = {"optimizer": "adamw", "lr": LR, "weight_decay": 0.01, "beta2": 0.999, "epsilon": 1e-6}
    unused = {"steps": 1, "seconds": None, "batch": 1, "seed": 0, "warmup": 0, "decay": "linear", "log_every": 1}
    plan = TrainingPlan(micro_batch_tokens=capacity, evaluate_every=None, **settings, **unused)
    gradients, optimizers = Gradients(network, MaskedRows(), Ranks(), capacity), Optimizers(network, plan)

    def step(examples):
        loss = gradients.compute(examples, optimizers.scaler.scale)
        optimizers.step(LR)
        return loss

    return step


def transformers_step(network):
    with tempfile.TemporaryDirectory() as folder:
        save_network(network, Path(folder), SPECIAL)
        model = transformers.AutoModelForMaskedLM.from_pretrained(folder, attn_implementation="sdpa")
    model.to(network.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LR, eps=1e-6, fused=True)

    def step(examples):
        ids = np.stack([example.ids for example in examples])
        labels = np.full_like(ids, -100)
        for row, example in zip(labels, examples, strict=True):
            row[example.rows] = example.targets
        with network.autocast():
            loss = model(input_ids=network.tensor(ids), labels=network.tensor(labels)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="mini")
    parser.add_argument("--device", default="auto")
    for name, default in {"vocab": 30000, "batch": 32, "length": 128, "repeats": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    transformers.logging.disable_progress_bar()
    hardware, (layers, width) = choose_hardware(options.device), SIZES[options.size]
    shape = {"vocab_size": options.vocab, "layers": layers, "width": width, "max_length": max(512, options.length)}
    network = new_network(new_config("bert", heads=("lm",), dropout=0.1, **shape), "paper", seed=0)
    attention = choose_attention("auto", hardware.device, hardware.dtype, HEAD_SIZE, dropout=True)
    network.place(hardware.device, hardware.dtype, attention.backend)
    steps = {"transformers": transformers_step(network), "lmcli": lmcli_step(network)}

    random = np.random.default_rng(0)
    seconds, losses = {name: [] for name in steps}, {}
    for _ in range(2 + options.repeats):
        examples = masked_batch(random, options)
        for name, step in steps.items():
            start = time.perf_counter()
            losses[name] = step(examples)
            synchronize(hardware.device)
            seconds[name].append(time.perf_counter() - start)

    print(f"MLM step: {options.size}, {options.batch} x {options.length}, vocabulary {options.vocab:,}, {hardware}")
    for name in steps:
        median = statistics.median(seconds[name][2:])
        rate = options.batch * options.length / median
        print(f"{name:>14} {median:8.3f} s {rate:12,.0f} tokens/s   last loss {losses[name]:.3f}")
    ratios = [peer / own for peer, own in zip(seconds["transformers"][2:], seconds["lmcli"][2:], strict=True)]
    print(f"lmcli is {statistics.median(ratios):.2f}x as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
