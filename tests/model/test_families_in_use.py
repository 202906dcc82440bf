"""The families that depart from BERT's and Llama's layout, through the commands, with small random weights."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lmcli
from lmcli.data.packing import TokenSequence, pack
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.files.folder import load_network, save_network
from lmcli.model.network import Network
from lmcli.model.prefix_cache import PrefixCache, Tree, read_trees
from tests import toy as data
from tests.export.test_onnx import STORED, TEXTS
from tests.model import oracle
from tests.model.oracle import DECODERS, SPECIAL, load_theirs, ragged_batch, their_model
from tests.training.steps import examples_of, network_for
from tests.training.test_compiled import LENGTHS, assert_as_eager, compiled_gradients, counting

ENCODERS, QWENS = ("mpnet", "deberta-v2", "electra", "albert"), ("qwen2", "qwen3")
QUICK = {"batch": 16, "lr": 3e-3, "device": "cpu"}
# Each task's data, and its head.
TASKS = {
    "classify": (data.write_reviews, "reviews.jsonl", "sequence"),
    "ner": (data.write_entities, "entities.conll", "token"),
    "qa": (data.write_questions, "questions.jsonl", "span"),
    "choice": (data.write_choices, "choices.jsonl", "choice"),
}


def slow_but(quick, cases):
    return [pytest.param(*case, marks=[] if case in quick else [pytest.mark.slow]) for case in cases]


def published(folder, family, lively=False):
    """As transformers would save it. Unless `lively`, its weights are small enough to learn from."""
    tokenizer = Tokenizer.load(STORED / "tokenizer").with_template("decoder" if family in DECODERS else "bert")
    ids = {f"{role}_token_id": getattr(tokenizer.special, role) for role in ("pad", "bos", "eos")}
    model = their_model(family, "lm", vocab_size=tokenizer.vocab_size, max_position_embeddings=66, **ids)
    torch.manual_seed(0)
    (model if lively else type(model)(model.config)).save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def assert_the_same_in_transformers(folder):
    network = load_network(folder)
    config, head = network.config, network.config.heads[0]
    batch = [(ids + 9, segments) for ids, segments in ragged_batch(config)]  # past this tokenizer's special ids
    expected = oracle.their_logits(load_theirs(folder, head, config.causal)[0], head, batch)
    assert expected.std() > 1e-3
    torch.testing.assert_close(oracle.our_logits(network, head, batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "task"),
    slow_but([("deberta-v2", "classify")], [(family, task) for family in (*ENCODERS, *QWENS) for task in TASKS]),
)
def test_it_learns_a_task_and_the_result_runs_in_transformers(tmp_path, family, task):
    write, name, _ = TASKS[task]
    model, examples = published(tmp_path / "model", family), write(tmp_path / name)
    result = lmcli.finetune(task, examples, model=model, steps=80, **QUICK)
    metrics = lmcli.evaluate(examples, model=result["path"])["metrics"]
    assert metrics.get("f1", metrics.get("accuracy")) > 0.9
    assert_the_same_in_transformers(result["path"])


@pytest.mark.slow
@pytest.mark.parametrize("family", [*ENCODERS, *QWENS])
def test_it_is_pretrained_onward(tmp_path, family):
    model, corpus = published(tmp_path / "model", family), data.write_topic_corpus(tmp_path / "corpus.txt")
    before = lmcli.evaluate(corpus, model=model)["metrics"]["loss"]
    result = lmcli.pretrain("clm" if family in QWENS else "mlm", corpus, model=model, steps=40, **QUICK)
    assert lmcli.evaluate(corpus, model=result["path"])["metrics"]["loss"] < 0.7 * before
    assert_the_same_in_transformers(result["path"])


@pytest.mark.slow
@pytest.mark.parametrize("family", [*ENCODERS, *QWENS])
def test_it_is_distilled_into_its_first_layer(tmp_path, family):
    examples = data.write_reviews(tmp_path / "reviews.jsonl")
    teacher = lmcli.finetune("classify", examples, model=published(tmp_path / "model", family), steps=80, **QUICK)
    result = lmcli.distill(examples, model=teacher["path"], layers=1, steps=40, **QUICK)
    assert load_network(result["path"]).config.layers == 1
    assert lmcli.evaluate(examples, model=result["path"])["metrics"]["accuracy"] > 0.9
    assert_the_same_in_transformers(result["path"])


@pytest.mark.parametrize("lora", [None, pytest.param(4, marks=pytest.mark.slow)])
def test_alberts_one_block_is_trained_stored_once_and_resumed(tmp_path, lora):
    model, examples = published(tmp_path / "model", "albert"), data.write_reviews(tmp_path / "reviews.jsonl")
    options = {"model": model, "steps": 6, "lora": lora, **QUICK}
    lmcli.finetune("classify", examples, out=tmp_path / "whole", **options)
    assert "resume" in lmcli.finetune("classify", examples, out=tmp_path / "broken", stop_after=1e-6, **options)
    lmcli.finetune("classify", examples, out=tmp_path / "broken", resume=True, **options)
    before, whole, broken = (load_file(tmp_path / name / "model.safetensors") for name in ("model", "whole", "broken"))
    torch.testing.assert_close(broken, whole, atol=0, rtol=0)
    (name,) = (name for name in whole if name.endswith("ffn.weight"))
    assert not torch.equal(whole[name], before[name])
    assert_the_same_in_transformers(tmp_path / "whole")


@pytest.mark.parametrize("family", [*ENCODERS, *QWENS])
@pytest.mark.parametrize("recompute", [False, True])
def test_every_weight_gets_the_gradient_that_it_gets_in_transformers(tmp_path, family, recompute):
    model = their_model(family, "token")
    model.save_pretrained(tmp_path / "theirs")
    loaded = load_network(tmp_path / "theirs")
    network = Network(loaded.config.with_dropout(0.0))
    network.load_state_dict(loaded.state_dict())
    network.transformer.recompute_activations = recompute
    batch = ragged_batch(network.config)
    for logits, own in ((oracle.our_logits, network), (oracle.their_logits, model)):
        logits.__wrapped__(own, "token", batch).logsumexp(1).sum().backward()
        for weight in own.parameters():
            weight.data = weight.grad
    model.save_pretrained(tmp_path / "gradients")
    expected = load_network(tmp_path / "gradients").state_dict()
    torch.testing.assert_close(network.state_dict(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", oracle.SMALL)
def test_the_mean_is_offered_only_where_transformers_computes_it_too(tmp_path, family):
    their_model(family, "sequence").save_pretrained(tmp_path / "theirs")
    network = load_network(tmp_path / "theirs")
    assert network.config.can_norm_mean == (family in ("bert", "roberta", "xlm-roberta"))
    if network.config.can_norm_mean:
        network.config = replace(network.config, pooling="normed_mean")
        save_network(network, tmp_path / "ours", SPECIAL)
        batch = ragged_batch(network.config)
        expected = oracle.their_logits(load_theirs(tmp_path / "ours", "sequence", False)[0], "sequence", batch)
        torch.testing.assert_close(oracle.our_logits(network, "sequence", batch), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("family", QWENS)
def test_qwen_writes_what_it_writes_in_transformers(tmp_path, family):
    folder = published(tmp_path / "model", family, lively=True)
    theirs, tokenizer = load_theirs(folder, "lm", True)[0], Tokenizer.load(folder)
    answers = lmcli.load(folder, temperature=0, max_new_tokens=8).predict(TEXTS)
    for answer, ids in zip(answers, tokenizer.encode_ids(TEXTS), strict=True):
        prompt = torch.tensor(tokenizer.wrap(ids)[0])[None]
        written = theirs.generate(prompt, do_sample=False, max_new_tokens=8)[0, prompt.shape[1] :]
        assert answer["completion"] == tokenizer.decode(written.tolist()) != ""


@pytest.mark.parametrize("family", QWENS)
@torch.inference_mode()
def test_qwen_reads_a_shared_prefix_as_it_reads_the_whole_text(tmp_path, family):
    their_model(family, "lm").save_pretrained(tmp_path)
    network, ids = load_network(tmp_path), np.arange(7, 22)
    shared = read_trees(network, PrefixCache(network, ids[:6]), [Tree(6, ids[6:10], [ids[10:]])])
    torch.testing.assert_close(shared, network(pack([TokenSequence(ids, np.arange(9, 15))])), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"position_bias": "disentangled", "position_buckets": 8, "max_distance": 15, "attention_scale": 0.1},
        {"shared_layers": True, "embedding_width": 16, "qk_norm": True},
    ],
)
def test_one_compiled_graph_serves_texts_of_any_length(monkeypatch, changes):
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)
    counter, steps = counting(monkeypatch, "aot_eager"), [examples_of("mlm", lengths) for lengths in LENGTHS]
    assert_as_eager(compiled_gradients(network_for("mlm", "bert", layers=2, **changes), "mlm", steps[:2]), "mlm", steps)
    assert counter.frame_count == 1


@pytest.mark.parametrize("family", [*ENCODERS, *QWENS])
@torch.inference_mode()
def test_bf16_is_close_to_fp32(tmp_path, family, recwarn):
    their_model(family, "lm").save_pretrained(tmp_path)
    network = load_network(tmp_path)
    exact = oracle.our_logits(network, None, batch := ragged_batch(network.config))
    with network.place(network.device, torch.bfloat16, "torch").for_inference().autocast():
        assert 0 < (oracle.our_logits(network, None, batch) - exact).norm() / exact.norm() < 0.03
    assert not [own for own in recwarn if "dtype" in str(own.message)]
