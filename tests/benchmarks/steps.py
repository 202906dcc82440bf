"""One training step of the same maths: equal weights and batches, dropout 0.1, clipping and fused AdamW.

No sequence is padded, so neither packing nor sorting by length gains anything here.
"""

from functools import partial

import numpy as np

from lmcli.data.packing import pack
from lmcli.model.files.folder import load_network
from lmcli.runtime.allocator import keep_freed_memory, limit_shape_caches
from lmcli.runtime.ranks import Ranks
from lmcli.tasks.base import Example, joined_targets
from lmcli.training.gradients import Gradients, micro_batch_tokens
from lmcli.training.optimizers import Optimizers
from lmcli.training.planning.plan import TrainingPlan
from tests.benchmarks import peers
from tests.benchmarks.harness import OWN, quiet_transformers, show, take_turns

LR, WEIGHT_DECAY, BETA2, MASK_ID = 1e-4, 0.01, 0.999, 4


class TokenTargets:
    def target_counts(self, examples):
        return [sum(len(example.targets) for example in examples)]

    def summed_losses(self, network, examples):
        return [network.lm_loss(network(pack(examples)), joined_targets(network, examples))]


def batches(objective, vocab_size, batch, length):
    random = np.random.default_rng(0)

    def example(ids):
        if objective == "clm":
            return Example(ids[:-1], np.arange(length), targets=ids[1:])
        rows = np.sort(random.permutation(length)[: round(0.15 * length)])
        return Example(np.where(np.isin(np.arange(length), rows), MASK_ID, ids[:-1]), rows, targets=ids[rows])

    while True:
        yield [example(ids) for ids in random.integers(MASK_ID + 1, vocab_size, (batch, length + 1))]


def own_step(folder, *shape):
    return own_turns(load_network(folder), batches(*shape))


def own_turns(network, upcoming):
    keep_freed_memory()  # as every stage does
    limit_shape_caches()
    capacity = micro_batch_tokens(network.config, network.device)
    settings = {"optimizer": "adamw", "lr": LR, "weight_decay": WEIGHT_DECAY, "beta2": BETA2, "epsilon": 1e-8}
    unused = {"steps": 1, "seconds": None, "batch": 1, "seed": 0, "warmup": 0, "decay": "linear", "log_every": 1}
    plan = TrainingPlan(micro_batch_tokens=capacity, evaluate_every=None, **settings, **unused)
    gradients, optimizers = Gradients(network, TokenTargets(), Ranks(), capacity), Optimizers(network, plan)

    def turn():
        loss = gradients.compute(next(upcoming))
        optimizers.step(LR)
        return loss.item()

    return turn


def peer_step(folder, *shape):
    transformers = quiet_transformers()
    kind = transformers.AutoModelForMaskedLM if shape[0] == "mlm" else transformers.AutoModelForCausalLM
    step = peers.stepper(kind.from_pretrained(folder, attn_implementation="sdpa"), WEIGHT_DECAY, BETA2)
    upcoming = batches(*shape)
    return lambda: step(next(upcoming), LR)


def compare(objective, size, vocab_size, batch, length, folder, options):
    peers.new_model(objective, size, vocab_size, 512, dropout=0.1).save_pretrained(folder)
    given = (folder, objective, vocab_size, batch, length)
    contestants = {"transformers": partial(peer_step, *given), OWN: partial(own_step, *given)}
    results = take_turns(contestants, options.repeats or 5, warm_ups=2)
    title = f"{objective.upper()} step: {size}, {batch} x {length} tokens, vocabulary {vocab_size:,}"
    show(title, results, lambda loss: f"last loss {loss:.2f}")


mlm_mini = partial(compare, "mlm", "mini", 30000, 32, 128)
mlm_base = partial(compare, "mlm", "base", 30000, 8, 128)
clm_mini = partial(compare, "clm", "mini", 50257, 16, 256)
