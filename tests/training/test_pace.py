import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lmcli import events
from lmcli.data.packing import pack
from lmcli.kernels.attention.layout import packed_layout
from lmcli.model.files.folder import load_network
from lmcli.model.layers import attention as layers
from lmcli.tasks.base import Example
from lmcli.training import loop
from lmcli.training.pace import Pace
from lmcli.training.peaks import peak_of, step_flops
from tests.model.oracle import their_model
from tests.training.short_runs import pretrain
from tests.training.steps import examples_of, network_for


def test_the_rate_is_recent_and_pauses_count_only_in_the_time_left():
    pace = Pace(peak_flops=1000.0)
    assert pace.figures(10) == {}
    for seconds in [10.0] * 5 + [1.0] * 20:
        pace.add_step(seconds, 100, 400.0)
    pace.add_pause(30.0)
    assert pace.figures(10) == {"tokens/s": 100.0, "share_of_peak": 0.4, "seconds_left": 40.0}


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H20", 148),
        ("NVIDIA H200", 989),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("Tesla V100-PCIE-16GB", 112),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_is_known_by_whole_words_of_its_name(name, teraflops):
    assert peak_of(name) == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize(("name", "arch", "windows"), [("mlm", "modernbert", (3, None)), ("clm", "llama", (None, 5))])
def test_a_steps_operations_are_those_that_pytorch_counts(monkeypatch, name, arch, windows):
    network, examples = network_for(name, arch, layers=2, windows=windows), examples_of(name, [20, 20])
    config, packed, pairs = network.config, pack(examples), 0
    for window, rows in zip(windows, (None, packed.rows), strict=True):
        place = {"device": torch.device("cpu"), "backend": "torch"}
        spans = packed_layout(packed.offsets, causal=config.causal, window=window, rows=rows, **place).spans
        pairs += np.sum(spans.key_ends - spans.key_starts)
    monkeypatch.setattr(layers, "attention", lambda q, *_, **__: q)
    with FlopCounterMode(display=False) as counter:
        network.double().lm_logits(network(packed))
    assert step_flops(config, examples) == pytest.approx(3 * (counter.get_total_flops() + 4 * pairs * config.width))


def test_an_encoder_decoder_counts_a_shared_source_once_and_lora_no_gradients_of_weights(monkeypatch, tmp_path):
    their_model("t5", "lm").save_pretrained(tmp_path)
    network, source, pairs = load_network(tmp_path), np.arange(9), []
    examples = [
        Example(np.arange(size), np.arange(size), source=own)
        for size, own in ((4, source), (2, source), (5, source[:3]))
    ]

    def attention(q, k, v, layout, *_, **__):
        pairs.append(np.sum(layout.spans.key_ends - layout.spans.key_starts) * q[0].numel())
        return q

    monkeypatch.setattr(layers, "attention", attention)
    with FlopCounterMode(display=False) as counter:
        network.double().lm_logits(network(pack(examples)))
    for has_lora, passes in ((False, 3), (True, 2)):
        assert step_flops(network.config, examples, has_lora) == passes * counter.get_total_flops() + 12 * sum(pairs)


@pytest.mark.parametrize("peak", [None, 1e12])
def test_progress_has_the_share_of_a_known_peak(toy, tmp_path, monkeypatch, peak):
    monkeypatch.setattr(loop, "peak_flops", lambda device, dtype: peak)
    seen = []
    with events.listening(lambda event: getattr(event, "activity", "") == "Training" and seen.append(event.figures)):
        pretrain(toy, tmp_path / "run", steps=3)
    assert list(seen[0]) == ["loss"]
    assert set(seen[1]) == {"loss", "tokens/s", "seconds_left"} | ({"share_of_peak"} if peak else set())
    assert seen[1]["seconds_left"] > seen[2]["seconds_left"] == 0
    assert 0 < seen[1].get("share_of_peak", 0.5) < 1
