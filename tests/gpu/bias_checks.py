"""Position biases and cross-attention: the kernels against float64, and small models against the CPU."""

from functools import partial

import numpy as np
import torch

import lmcli
from lmcli.data.packing import TokenSequence, pack
from lmcli.kernels.attention.backends import choose_attention
from lmcli.kernels.attention.check import TOLERANCES
from lmcli.model.generation.batch import Request, generate
from lmcli.model.generation.decoding import Decoding
from tests.gpu.checks import agreement, attention_checks
from tests.gpu.families import random_network, write_random_model
from tests.gpu.step_checks import watched_run

VOCABULARY = 70


def check_step(bench, family, backend):
    """The whole gradient, and by itself that of each table of biases, which the whole would hide."""
    draw = partial(np.random.default_rng(0).integers, 2, VOCABULARY)
    packed = pack(
        [
            TokenSequence(draw(own), np.arange(own), source=draw(other) if family == "t5" else None)
            for own, other in ((40, 9), (1, 70), (12, 1))
        ]
    )
    exact = random_network(family, VOCABULARY).double()
    runs = []
    for network in (exact, random_network(family, VOCABULARY).place(bench.device, bench.dtype, backend)):
        with network.autocast():
            network.lm_loss(network(packed), network.tensor(np.roll(packed.ids, 1))).backward()
        grads = {name: weight.grad.flatten().cpu().double() for name, weight in network.named_parameters()}
        runs.append([torch.cat(list(grads.values())), *(grads[name] for name in grads if "position_bias" in name)])
    assert len(runs[0]) > 1, "no table was found"
    errors = [float((found - wanted).norm() / wanted.norm()) for wanted, found in zip(*runs, strict=True)]
    assert all(error < TOLERANCES[bench.dtype] for error in errors), f"relative errors {errors}"
    return f"relative error {max(errors):.1e}"


def check_writing(bench, backend):
    """A model that knows its answers by heart, so that rounding cannot change a token. Each is its source reversed."""
    network, sources = random_network("t5", VOCABULARY), [np.arange(9 * at + 2, 10 * at + 4) for at in range(5)]
    answers = [source[::-1].tolist() for source in sources]
    texts = zip(sources, answers, strict=True)
    packed = pack([TokenSequence(np.array([0, *own]), np.arange(len(own) + 1), source=source) for source, own in texts])
    targets, optimizer = (
        torch.tensor([token for own in answers for token in (*own, 1)]),
        torch.optim.Adam(network.parameters(), 1e-3),
    )
    for _ in range(200):
        optimizer.zero_grad()
        network.lm_loss(network(packed), targets).backward()
        optimizer.step()
    network.place(bench.device, bench.dtype, backend).for_inference()
    for beams in (1, 3):
        requests = [Request(source, 10) for source in sources]
        with network.autocast():
            generate(network, requests, Decoding(10, end_ids=(1,), beams=beams), context=64)
        assert [request.tokens for request in requests] == answers
    return "the learned answers"


def bias_checks(bench):
    device, dtype = bench.device, bench.dtype
    cases = [("torch", dtype, 64, True, bias) for bias in ("distance", "disentangled")]
    if bench.is_ampere:
        cases += [("triton", torch.float16, 64, False, "distance")]
        cases += [("triton", dtype, head_size, True, "distance") for head_size in (64, 32, 128)]
    yield from attention_checks(device, cases)
    yield "--attention auto for T5", lambda: choose_attention("auto", device, dtype, 64, dropout=True, bias="distance")

    own = bench.place.get("attention", "torch")
    for family, backend in dict.fromkeys([("t5", own), ("t5", "torch"), ("mpnet", own), ("deberta-v2", "torch")]):
        yield f"gradient of {family} through {backend}, against float64", partial(check_step, bench, family, backend)

    def compiled_as_eager(family, **options):
        model = write_random_model(bench.folder / family, family, bench.toy["tokenizer"])
        train = partial(lmcli.finetune, "classify", bench.toy["reviews"], model=model, dropout=0.0)
        return agreement(*(watched_run(bench, train, compile=mode, **options) for mode in ("on", "off")))

    yield "compiled mpnet ends as eager, and never waits", partial(compiled_as_eager, "mpnet")
    yield "compiled deberta ends as eager, and never waits", partial(compiled_as_eager, "deberta-v2", attention="auto")
    yield "t5 writes, greedily and with beams", partial(check_writing, bench, own)
