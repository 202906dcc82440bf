import difflib
import inspect
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch

import lmcli
from lmcli.data.packing import TokenSequence, pack
from lmcli.data.tokenizer import Tokenizer
from lmcli.kernels import int8
from lmcli.kernels.int8 import Int8Linear, Quantised, largest_weight
from lmcli.model import quantisation
from lmcli.model.files.stored import StoredModel
from lmcli.model.layers import Linear, gelu_tanh
from tests.export.test_onnx import FAMILIES, STORED, tiny_model
from tests.model import oracle

pytestmark = pytest.mark.skipif(largest_weight() is None, reason="int8 needs an x86-64 processor")
TEXTS = ["So ba ko ze", "So ni mi fo ra ze ze", "So ko", "So tu ra ra fo"]


def operands():
    """Inputs as a transformer's are: off centre, and with a few channels a hundred times the rest."""
    torch.manual_seed(0)
    x = torch.randn(300, 256) + 3 * torch.randn(256)
    x[:, :3] *= 100
    weight = torch.randn(192, 256)
    weight[:, :3] /= 20
    return x, weight, torch.randn(192)


def relative_error():
    x, weight, bias = operands()
    found, wanted = Int8Linear(Quantised.of(weight, bias, x[:60], largest_weight()))(x[60:]), x[60:] @ weight.T + bias
    return float((found - wanted).norm() / (wanted - wanted.mean(dim=0)).norm())


@contextmanager
def eight_bit_weights():
    """A processor without VNNI rounds weights twice as coarsely, so there exact arithmetic stands in for oneDNN."""
    with pytest.MonkeyPatch.context() as patch:
        if largest_weight() < 127:
            patch.setattr(quantisation, "largest_weight", lambda: 127)
            patch.setattr(int8, "_packed", lambda weights: weights.double().T)
            patch.setattr(int8, "_product", lambda q, weights, scales, _: (q.double() @ weights).float() * scales)
        yield


def test_the_product_is_close_despite_outliers():
    assert 0 < relative_error() < 0.02


def test_onednn_gives_the_exact_product_of_the_integers():
    limit, generator = largest_weight(), torch.Generator().manual_seed(0)
    q = torch.randint(0, 256, (8, 96), dtype=torch.uint8, generator=generator)
    weights = torch.randint(-limit, limit + 1, (48, 96), dtype=torch.int8, generator=generator)
    found = int8._product(q, int8._packed(weights), torch.ones(48), torch.zeros(48).long())
    assert torch.equal(found.long(), q.long() @ weights.long().T)


def test_channels_that_are_silent_in_the_sample_do_not_drown_the_others():
    x, weight, _ = operands()
    x = (torch.randn_like(x) - 2.5).relu()  # as sparse as T5's
    x[:, :20] = 3 * torch.rand(len(x), 20)
    found, wanted = Int8Linear(Quantised.of(weight, None, x[:60], largest_weight()))(x[60:]), x[60:] @ weight.T
    assert (found - wanted).norm() / wanted.norm() < 0.02


@pytest.mark.parametrize("isa", ["AVX2", "SSE41"])
def test_it_is_as_close_on_a_processor_without_vnni(isa):
    script = f"import {__name__} as test; print(test.largest_weight(), test.relative_error())"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": isa}
    printed = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    limit, error = printed.stdout.split()
    assert limit == "63" and float(error) < 0.02


def test_a_tokens_result_is_the_same_bits_in_any_batch_and_any_run_of_outputs():
    x, weight, bias = operands()
    projection = Int8Linear(Quantised.of(weight, bias, x[:60], largest_weight()))
    whole = projection(x)
    for count in (0, 1, 2, 3, 5, 9, 17, 35, 64, 131):
        assert torch.equal(projection(x[7 : 7 + count]), whole[7 : 7 + count])
    assert torch.equal(projection(x, slice(64, None)), whole[:, 64:])
    assert projection(torch.full((1, 256), float("nan"))).isnan().all()


@pytest.mark.parametrize("task", ["mlm", "nsp", "clm", "classify", "ner"])
def test_every_task_scores_about_as_in_fp32(toy, task):
    exact, quick = (lmcli.evaluate(model=toy[task], precision=own)["metrics"] for own in ("fp32", "int8"))
    assert quick["loss"] != exact["loss"]
    assert quick["loss"] == pytest.approx(exact["loss"], rel=0.02, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "options"), [("mlm", {"task": "embed", "per_token": True}), ("clm", {"temperature": 0})]
)
def test_an_answer_does_not_depend_on_its_neighbours_and_no_block_stays_in_fp32(toy, name, options):
    model = lmcli.load(toy[name], precision="int8", **options)
    assert model.predict(TEXTS) == list(map(model.predict, TEXTS))
    assert not any(isinstance(module, Linear) for module in model.stored.network.transformer.modules())


DECODERS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64},
    "llama": FAMILIES["bert"] | {"num_key_value_heads": 1},
    "qwen2": FAMILIES["bert"] | {"num_key_value_heads": 1},
    "qwen3": FAMILIES["bert"] | {"num_key_value_heads": 1, "head_dim": 12},
}


@pytest.mark.parametrize("family", FAMILIES | DECODERS)
def test_every_family_gives_about_the_vectors_of_fp32_in_any_batch(tmp_path, monkeypatch, family):
    monkeypatch.setitem(FAMILIES, family, (FAMILIES | DECODERS)[family])
    folder = tiny_model(tmp_path, family, "embed")
    with eight_bit_weights():
        models = [lmcli.load(folder, task="embed", precision=precision) for precision in ("fp32", "int8")]
        exact, quick = (torch.tensor([own["embedding"] for own in model.predict(TEXTS)]) for model in models)
    assert 0 < (quick - exact).norm() / exact.norm() < 0.03
    model, texts = lmcli.load(folder, task="embed", precision="int8", per_token=True), [*TEXTS, "So ba " * 9]
    assert model.predict(texts) == list(map(model.predict, texts))


@pytest.mark.parametrize("family", oracle.ENCODER_DECODERS)
def test_both_stacks_and_the_attention_between_them_are_quantised(tmp_path, family):
    tokenizer = Tokenizer.load(STORED / "tokenizer")
    oracle.their_model(family, "lm", vocab_size=tokenizer.vocab_size).save_pretrained(tmp_path / "model")
    tokenizer.save(tmp_path / "model")
    model, texts = StoredModel.open(tmp_path / "model"), list(map(np.array, tokenizer.encode_ids(TEXTS)))
    network = model.network.for_inference()
    packed = pack([TokenSequence(ids, np.arange(len(ids)), source=source) for source, ids in pairwise(texts)])
    exact = network.lm_logits(network(packed))
    with eight_bit_weights():
        quantisation.quantise(model)
        quick = network.lm_logits(network(packed))
    assert not any(isinstance(module, Linear) for module in network.transformer.modules())
    assert 0 < (quick - exact).norm() / exact.norm() < 0.05


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"])
def test_published_models_with_outliers_keep_their_loss(tmp_path, name):
    (path := tmp_path / "text.txt").write_text(inspect.getdoc(textwrap.TextWrapper) + inspect.getdoc(difflib.Differ))
    exact, quick = (lmcli.evaluate(path, model=name, precision=own)["metrics"]["loss"] for own in ("fp32", "int8"))
    assert quick != exact and quick == pytest.approx(exact, rel=0.03)


@pytest.mark.hub
def test_t5_keeps_its_logits_though_its_relu_is_mostly_zero():
    model = StoredModel.open("google-t5/t5-small")
    texts = ["translate English to German: A man sleeps on a green sofa.", "Ein Mann schläft auf einem grünen Sofa."]
    source, target = (model.tokenizer.wrap(ids)[0] for ids in model.tokenizer.encode_ids(texts))
    network = model.network.for_inference()
    packed = pack([TokenSequence(np.append(0, target[:-1]), np.arange(len(target)), source=source)])
    exact = network.lm_logits(network(packed)).softmax(1)
    quantisation.quantise(model)
    assert 0 < (network.lm_logits(network(packed)).softmax(1) - exact).abs().max() < 0.05


def test_the_cache_spares_the_work_and_follows_the_models_files(toy, tmp_path, monkeypatch):
    folder, made, make = shutil.copytree(toy["classify"], tmp_path / "model"), [], quantisation._quantised
    monkeypatch.setattr(quantisation, "_quantised", lambda *given: made.append(1) or make(*given))

    def answers():
        return lmcli.load(folder, precision="int8").predict(TEXTS)

    assert answers() == (first := answers()) and len(made) == 1
    (cached,) = (tmp_path / "user-cache").iterdir()
    cached.write_bytes(cached.read_bytes()[:-9])
    assert answers() == first and len(made) == 2
    shutil.copy(folder / "model.safetensors", tmp_path / "copy")
    (tmp_path / "copy").replace(folder / "model.safetensors")
    assert answers() == first and len(made) == 3


def test_other_processors_run_fp32_and_say_so(toy, monkeypatch, messages):
    monkeypatch.setattr(int8.platform, "machine", lambda: "arm64")
    monkeypatch.setattr(quantisation, "largest_weight", largest_weight.__wrapped__)
    assert lmcli.load(toy["ner"], precision="int8").predict(TEXTS) == lmcli.load(toy["ner"]).predict(TEXTS)
    assert "int8 needs an x86-64 processor, so this runs in fp32." in messages


def test_training_and_gpus_refuse_it(toy):
    with pytest.raises(lmcli.InputError, match="--precision is one of"):
        lmcli.finetune("ner", toy["entities"], precision="int8")
    with pytest.raises(lmcli.InputError, match="int8 runs on the CPU"):
        lmcli.load(toy["ner"], precision="int8", device="cuda")


def test_gelu_through_a_sigmoid_is_the_same_function():
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, 1e4])])
    torch.testing.assert_close(gelu_tanh(x), torch.nn.functional.gelu(x, approximate="tanh"))
