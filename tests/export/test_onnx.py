"""Exports, run in ONNX Runtime as a user would run them, against lmcli's own predictions."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from tokenizers import Tokenizer as Backend

import lmcli
from lmcli.data.tokenizer import Tokenizer
from lmcli.export import padded
from lmcli.model.architectures import template_style
from lmcli.model.families import config_from_json
from lmcli.model.files.folder import with_heads
from lmcli.model.files.stored import write_model
from lmcli.model.network import Network
from lmcli.results import ExportResult
from lmcli.stages import export
from lmcli.stages.inputs import newest_model
from tests.model.oracle import DISENTANGLED, our_logits

STORED = Path(__file__).parents[1] / "fixtures" / "format-1"
TEXTS = ["So ba ko ze mi tu ra fo ni ba ko", "So ko", "So ni mi fo ra"]
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
FAMILIES = {
    "bert": _SHAPE,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 40},
    "roberta": _SHAPE | {"type_vocab_size": 1, "pad_token_id": 0},
    "modernbert": _SHAPE | {"local_attention": 6, "global_attn_every_n_layers": 2},
    "mpnet": _SHAPE,
    "deberta-v2": _SHAPE | DISENTANGLED,
    "electra": _SHAPE | {"embedding_size": 16},
    # Rows of whole vector registers, as in published models: a sigmoid rounds a leftover part differently.
    "albert": _SHAPE | {"embedding_size": 16, "intermediate_size": 64},
}
# The head, its labels and its entries in config.json.
KINDS = {
    "classify": ("sequence", ("a", "b", "c"), {}),
    "multi-label": ("sequence", ("a", "b", "c"), {"problem_type": "multi_label_classification"}),
    "regression": ("sequence", ("value",), {"problem_type": "regression"}),
    "ner": ("token", ("O", "B-X", "I-X"), {}),
    "tag": ("token", ("NOUN", "VERB"), {}),
    "qa": ("span", (), {}),
    "choice": ("choice", (), {}),
    "mlm": ("lm", (), {}),
    "embed": ("lm", (), {}),
}
QUICK = [("modernbert", "classify"), ("bert", "choice"), ("roberta", "embed")]


def tiny_model(folder, family, kind, **changes):
    tokenizer, (head, labels, entries) = Tokenizer.load(STORED / "tokenizer"), KINDS[kind]
    sizes = {"model_type": family, "vocab_size": tokenizer.vocab_size, "max_position_embeddings": 64}
    config = replace(with_heads(config_from_json(sizes | FAMILIES[family]), (head,), labels, **entries), **changes)
    network, generator = Network(config), torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():  # large enough that attention matters
        weight.data.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.2, generator=generator)
    write_model(folder, network, tokenizer.with_template(template_style(config)), config.max_length)
    return folder


def run(result, texts, side="right"):
    """The outputs and the encodings, from the exported folder alone."""
    import onnxruntime  # after lmcli.export, which turns its telemetry off

    tokenizer = Backend.from_file(f"{result['path']}/tokenizer.json")
    tokenizer.enable_padding(direction=side)
    encoded = tokenizer.encode_batch(texts)
    session = onnxruntime.InferenceSession(f"{result['path']}/model.onnx")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {own.name: np.array([getattr(row, fields[own.name]) for row in encoded]) for own in session.get_inputs()}
    assert set(inputs) == set(
        json.loads(Path(result["path"], "tokenizer_config.json").read_text())["model_input_names"]
    )
    if result["task"] == "choice":
        inputs = {name: options[None] for name, options in inputs.items()}
    return session.run(result["outputs"], inputs), encoded


def exported_and_own(kind, result, folder, side="right"):
    """Numbers that lmcli's predictions hold, first as they follow from the export."""
    top = {"top": 3} if kind in ("classify", "multi-label") else {}
    model = lmcli.load(folder, task=result["task"], **top)
    if kind == "choice":
        (logits,), _ = run(result, [("So mi", text) for text in TEXTS], side)
        return softmax(logits[0]), model.predict({"text": "So mi", "choices": TEXTS})["scores"]
    if kind in ("ner", "tag", "qa", "mlm"):  # whose predictions are decoded from the logits of every token
        outputs, encoded = run(result, [("So mi", text) for text in TEXTS] if kind == "qa" else TEXTS, side)
        is_token = np.array([row.attention_mask for row in encoded], bool)
        batch = [
            (np.array(row.ids)[own], np.array(row.type_ids)[own]) for row, own in zip(encoded, is_token, strict=True)
        ]
        logits = np.stack(outputs, -1) if kind == "qa" else outputs[0]
        return logits[is_token], our_logits(model.stored.network, KINDS[kind][0], batch).numpy()
    (*_, found), answers = run(result, TEXTS, side)[0], model.predict(TEXTS)
    if kind == "embed":
        return found, [answer["embedding"] for answer in answers]
    if kind == "regression":
        return found[:, 0], [answer["value"] for answer in answers]
    by_label = [sorted((own["label"], own["score"]) for own in answer["candidates"]) for answer in answers]
    return softmax(found, -1) if kind == "classify" else expit(found), [[score for _, score in row] for row in by_label]


def cases(quick):
    slow = ((family, kind) for family in FAMILIES for kind in KINDS if (family, kind) not in quick)
    return [*quick, *(pytest.param(*case, marks=pytest.mark.slow) for case in slow)]


def task_of(kind):
    return "classify" if KINDS[kind][0] == "sequence" else kind


@pytest.mark.parametrize(("family", "kind"), cases(QUICK))
def test_an_export_answers_as_lmcli_does(tmp_path, family, kind):
    folder = tiny_model(tmp_path / "model", family, kind)
    result = lmcli.export_onnx(model=folder, task=task_of(kind))
    assert result.keys() == ExportResult.__annotations__.keys()
    for side in ("right", "left"):
        found, wanted = exported_and_own(kind, result, folder, side)
        assert np.std(wanted, axis=0).max() > 1e-3
        np.testing.assert_allclose(found, wanted, atol=2e-5, rtol=1e-4)
    graph = Path(result["path"], "model.onnx").read_bytes()
    assert graph == Path(result["path"], "onnx/model.onnx").read_bytes()
    assert b"transformer.py" not in graph
    with pytest.raises(lmcli.InputError, match="there is no model in the workspace"):
        newest_model()
    with pytest.raises(lmcli.InputError, match="is an export folder"):
        lmcli.load(result["path"])


@pytest.mark.parametrize(("family", "kind"), cases([("distilbert", "mlm")]))
def test_int8_is_close_and_cannot_saturate(tmp_path, family, kind):
    import onnx

    folder = tiny_model(tmp_path / "model", family, kind)
    result = lmcli.export_onnx(model=folder, task=task_of(kind), precision="int8")
    found, wanted = exported_and_own(kind, result, folder)
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)
    assert result["relative_error"] > 1e-4
    graph = onnx.load(Path(result["path"], "onnx/model_quantized.onnx")).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = [stored[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"]
    assert len(weights) >= (4 if family == "albert" else 8)
    # Without VNNI, two products of a weight and an unsigned byte are added in 16 bits.
    assert 2 * 255 * max(np.abs(weight.astype(int)).max() for weight in weights) < 2**15
    assert {node.domain for node in graph.node} == {""}


@pytest.mark.slow
def test_modernbert_pools_by_the_mean_too(tmp_path):
    folder = tiny_model(tmp_path / "model", "modernbert", "classify", pooling="mean")
    np.testing.assert_allclose(*exported_and_own("classify", lmcli.export_onnx(model=folder), folder), atol=2e-5)


def test_an_export_that_attends_to_padding_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(padded, "_UNSEEN", 0.0)
    with pytest.raises(lmcli.LmcliError, match="does not answer as the model does"):
        lmcli.export_onnx(model=tiny_model(tmp_path / "model", "bert", "qa", layers=1), out=tmp_path / "out")
    assert not list(tmp_path.rglob("*.onnx"))


def test_what_cannot_be_exported_is_refused(tmp_path, monkeypatch, workspace):
    encoder = tiny_model(tmp_path / "encoder", "bert", "tag")
    monkeypatch.setattr(export, "_MOST_BYTES", 1000)
    for options, cause in [
        ({"model": STORED / "sweep/1x16-256"}, "is a decoder"),
        ({"model": tiny_model(tmp_path / "bilstm", "bert", "tag", bilstm_width=8)}, "BiLSTM"),
        ({"model": encoder, "task": "qa"}, "no trained head"),
        ({"model": encoder, "precision": "fp16"}, "one of fp32, int8"),
        ({"model": encoder}, "2 GiB"),
    ]:
        with pytest.raises(lmcli.InputError, match=cause):
            lmcli.export_onnx(**options)
    assert not workspace.exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(lmcli.LmcliError, match=r"needs onnxscript, from the onnx extra: pip install .*\[onnx\]"):
        lmcli.export_onnx(model=STORED / "model")
