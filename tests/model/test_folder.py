"""The ways in which real checkpoints differ, and in which folders break."""

import json
import os
import resource
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmcli.errors import InputError, LmcliError
from lmcli.model.files.folder import load_network, locate_model, save_network
from lmcli.model.network import Network
from tests.model import oracle
from tests.model.oracle import LABELS, SPECIAL, assert_same_logits, our_network, their_model
from tests.store.mock_hub import hub  # noqa: F401

TOKENS = "bert.embeddings.word_embeddings.weight"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def store(folder, family, head, **settings):
    model = their_model(family, head, **settings)
    model.save_pretrained(folder)
    return model


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def rename_weights(folder, rename):
    edit_weights(folder, lambda weights: {rename(name): weights[name] for name in weights})


def drop_weight(folder, dropped):
    edit_weights(folder, lambda weights: {name: weights[name] for name in weights if name != dropped})


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(stored_config(folder) | changes))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
        lambda name: name.removeprefix("bert."),
        lambda name: name.replace(TOKENS, "cls.predictions.decoder.weight"),
        lambda name: name.replace("predictions.bias", "predictions.decoder.bias"),
    ],
    ids=["gamma and beta", "no prefix", "tied matrix", "tied bias"],
)
def test_other_names_for_the_same_weights_load(folder, rename, messages):
    model = store(folder, "bert", "lm")
    rename_weights(folder, lambda name: name.replace("gamma", "weight").replace("beta", "bias"))
    before = load_file(folder / "model.safetensors").keys()
    rename_weights(folder, rename)
    assert load_file(folder / "model.safetensors").keys() != before
    network = load_network(folder)
    assert network.parameter_count == model.num_parameters()
    assert not messages
    assert_same_logits(network, model, "lm")


def test_both_names_of_a_tied_matrix_must_agree(folder):
    model = store(folder, "bert", "lm")
    edit_weights(folder, lambda weights: weights | {"cls.predictions.decoder.weight": weights[TOKENS] + 0})
    assert_same_logits(load_network(folder), model, "lm")
    edit_weights(folder, lambda weights: weights | {"cls.predictions.decoder.weight": weights[TOKENS] + 1})
    with pytest.raises(InputError, match="tie_word_embeddings"):
        load_network(folder)


def test_a_square_gpt2_matrix_is_transposed(folder):
    stored = store(folder, "gpt2", "lm").transformer.h[0].attn.c_proj.weight
    loaded = load_network(folder).transformer.blocks[0].attention.out.weight
    assert torch.equal(loaded, stored.T)
    assert loaded.is_contiguous()


def test_robertas_usable_positions_exclude_its_offset(folder):
    model = store(folder, "roberta", "lm", max_position_embeddings=514)
    network = load_network(folder)
    assert network.config.max_length == 512
    assert_same_logits(network, model, "lm", oracle.ragged_batch(network.config, (512, 3)))
    with pytest.raises(ValueError, match="512 positions"):
        oracle.our_logits(network, "lm", oracle.ragged_batch(network.config, (513,)))
    save_network(network, folder, SPECIAL._replace(pad=0))
    assert load_network(folder).config.position_offset == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sharded_and_half_precision_files_load(folder, dtype):
    their_model("llama", "lm").to(dtype).save_pretrained(folder, max_shard_size="8KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    network = load_network(folder)
    assert {parameter.dtype for parameter in network.parameters()} == {torch.float32}
    assert_same_logits(network, oracle.load_theirs(folder, "lm", causal=True)[0], "lm")
    shards[1].unlink()
    with pytest.raises(InputError, match=f"{shards[1].name}: cannot be read"):
        load_network(folder)


def test_a_file_whose_header_is_not_padded_loads_aligned(folder):
    model = store(folder, "bert", "lm")
    path = folder / "model.safetensors"
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    network = load_network(folder)
    assert not any(parameter.data_ptr() % 4 for parameter in network.parameters())
    assert_same_logits(network, model, "lm")


def test_training_changes_every_parameter_and_never_the_file(folder):
    store(folder, "bert", "lm")
    content = (folder / "model.safetensors").read_bytes()
    network, untouched = load_network(folder), load_network(folder)
    assert not network.training
    optimizer = torch.optim.SGD(network.parameters(), lr=1)
    sum(parameter.sum() for parameter in network.parameters()).backward()
    optimizer.step()
    assert (folder / "model.safetensors").read_bytes() == content
    save_network(network, folder, SPECIAL)  # over the file that both networks came from
    expected = {name: tensor - 1 for name, tensor in untouched.state_dict().items()}
    torch.testing.assert_close(load_network(folder).state_dict(), expected, rtol=0, atol=0)


def test_loading_makes_no_slow_imports(folder):
    save_network(our_network("bert", ("lm", "nsp")), folder, SPECIAL)
    script = (
        "import sys; from lmcli.model.files.folder import load_network, locate_model;"
        "load_network(locate_model(sys.argv[1]));"
        "print(*{'torch._dynamo', 'sympy', 'transformers', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True).strip() == ""


def test_unknown_weights_are_reported_and_buffers_are_not(folder, messages):
    store(folder, "roberta", None)
    edit_weights(folder, lambda weights: weights | {"embeddings.position_ids": torch.arange(5)})
    assert load_network(folder).config.heads == ()  # nor is the pooler that RoBERTa never trained
    assert not messages
    edit_weights(folder, lambda weights: weights | {"crf.transitions": torch.ones(3, 3)})
    load_network(folder)
    assert len(messages) == 1
    assert messages[0].endswith(": crf.transitions.")


@pytest.mark.parametrize(
    ("family", "head", "dropped", "left"),
    [
        ("bert", "lm", "cls.predictions.transform.dense.bias", ()),
        ("bert", "sequence", "classifier.bias", ("pooler",)),
        ("bert", "sequence", "bert.pooler.dense.weight", ()),
        ("modernbert", "token", "head.dense.weight", ()),
        ("llama", "token", "score.bias", ()),
        ("gpt2", "sequence", "score.weight", ()),
    ],
)
def test_a_partial_head_is_never_offered(folder, family, head, dropped, left):
    store(folder, family, head)
    drop_weight(folder, dropped)
    config = load_network(folder).config
    assert (config.heads, config.labels) == (left, ())


def test_a_classifier_is_of_the_kind_that_the_config_names(folder, messages):
    store(folder, "bert", "sequence")
    edit_config(folder, architectures=["BertForTokenClassification"])
    assert load_network(folder).config.heads == ("token", "pooler")
    edit_config(folder, architectures=["BertForMaskedLM"])
    assert load_network(folder).config.heads == ("pooler",)
    assert "classifier.weight" in messages[0]


def test_a_decoder_that_names_no_class_is_a_language_model(folder):
    store(folder, "gpt2", "lm")
    edit_config(folder, architectures=None)
    assert load_network(folder).config.heads == ("lm",)


def test_labels_come_in_the_order_of_their_ids(folder):
    names = {index: f"class {index}" for index in range(12)}
    store(folder, "bert", "sequence", id2label=names)
    edit_config(folder, id2label=dict(reversed(names.items())))
    assert load_network(folder).config.labels == tuple(names.values())
    edit_config(folder, id2label=None)
    assert load_network(folder).config.labels[11] == "LABEL_11"
    edit_config(folder, id2label={"0": "yes", "1": "no"})
    with pytest.raises(InputError, match=r"config\.json: id2label must name the ids 0 to 11"):
        load_network(folder)


@pytest.mark.parametrize(
    ("heads", "labels", "kept"),
    [(("sequence",), LABELS, True), (("sequence",), ("good", "bad"), False), (("token",), LABELS, False)],
)
def test_a_heads_settings_go_when_the_head_does(folder, heads, labels, kept):
    store(folder, "bert", "sequence", problem_type="multi_label_classification", their_own_note="stays")
    edit_config(folder, _name_or_path="/home/someone/model")
    config = replace(load_network(folder).config, heads=heads, labels=labels)
    save_network(oracle.randomise(Network(config)), folder, SPECIAL)
    written = stored_config(folder)
    assert ("problem_type" in written) == kept
    assert written["label2id"] == {label: index for index, label in enumerate(labels)}
    assert written["their_own_note"] == "stays"
    assert "_name_or_path" not in written


def test_special_ids_never_fall_to_a_familys_defaults(folder):
    save_network(our_network("modernbert", ("lm",)), folder, SPECIAL._replace(bos=None, eos=None))
    config = oracle.load_theirs(folder, "lm", causal=False)[0].config
    roles = ("pad", "cls", "sep", "bos", "eos")
    assert [getattr(config, f"{role}_token_id") for role in roles] == [1, 2, 3, None, None]


def test_a_chat_models_several_end_ids_are_kept(folder):
    store(folder, "llama", "lm", eos_token_id=[9, SPECIAL.eos])
    save_network(load_network(folder), folder, SPECIAL)
    assert stored_config(folder)["eos_token_id"] == [9, SPECIAL.eos]


def test_transformers_finds_the_last_token_of_a_decoder_with_no_pad_token(folder):
    network = our_network("llama", ("sequence",))
    save_network(network, folder, SPECIAL._replace(pad=None))
    assert_same_logits(network, oracle.load_theirs(folder, "sequence", causal=True)[0], "sequence")


def test_the_same_weights_give_the_same_bytes_with_ordinary_permissions(folder):
    network, seen = our_network("bert", ("lm", "nsp")), set()
    umask = os.umask(0o027)
    try:
        for _ in range(5):
            save_network(network, folder, SPECIAL)
            seen |= {(path.name, path.stat().st_mode & 0o777, path.read_bytes()) for path in folder.iterdir()}
            network = load_network(folder)
    finally:
        os.umask(umask)
    assert sorted(entry[:2] for entry in seen) == [("config.json", 0o640), ("model.safetensors", 0o640)]


def test_a_write_that_does_not_fit_leaves_the_earlier_model(folder):
    save_network(our_network("bert", ("lm",)), folder, SPECIAL)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    other = our_network("llama", ("lm",))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(LmcliError, match=r"model\.safetensors: cannot be written: File too large"):
            save_network(other, folder, SPECIAL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_model_that_its_family_cannot_describe_is_not_written(folder):
    config = replace(our_network("bert", ("lm",)).config, gated=True)
    with pytest.raises(LmcliError, match="cannot hold this model's gated"):
        save_network(Network(config), folder, SPECIAL)
    assert not folder.exists()


def truncate(folder, size):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])


DAMAGE = {
    "safetensors: lacks the weight bert.encoder.layer.1.attention.self.key.bias": lambda folder: drop_weight(
        folder, "bert.encoder.layer.1.attention.self.key.bias"
    ),
    "safetensors: lacks the weight bert.encoder.layer.2.": lambda folder: edit_config(folder, num_hidden_layers=3),
    "safetensors: holds bert.encoder.layer.1.": lambda folder: edit_config(folder, num_hidden_layers=1),
    "position_embeddings.weight has the shape [24, 32], where config.json implies [9, 32]": lambda folder: edit_config(
        folder, max_position_embeddings=9
    ),
    f"safetensors: {TOKENS} is stored as I8": lambda folder: edit_weights(
        folder, lambda weights: weights | {TOKENS: weights[TOKENS].to(torch.int8)}
    ),
    "safetensors: is damaged or cut short": lambda folder: truncate(folder, -1),
    "safetensors: is damaged": lambda folder: truncate(folder, 0),
    "model: holds no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "model: its weights are stored only as a pickle": lambda folder: (folder / "model.safetensors").rename(
        folder / "pytorch_model.bin"
    ),
    "model: holds no config.json": lambda folder: (folder / "config.json").unlink(),
    "config.json, line 1: is damaged": lambda folder: (folder / "config.json").write_text("{"),
    "config.json: the model family 'mamba'": lambda folder: edit_config(folder, model_type="mamba"),
    "config.json: a model's layers must be": lambda folder: edit_config(folder, num_hidden_layers=0),
    "config.json: describes a model too large": lambda folder: edit_config(folder, vocab_size=10**17),
    "config.json: vocab_size must be": lambda folder: edit_config(folder, vocab_size=10**30),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_named_with_its_fault(folder, message):
    save_network(our_network("bert", ("lm",)), folder, SPECIAL)
    DAMAGE[message](folder)
    with pytest.raises(InputError) as caught:
        load_network(folder)
    assert message in str(caught.value)


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_downloaded(hub):  # noqa: F811
    hub.publish("org/mamba", {"config.json": b'{"model_type": "mamba"}', "model.safetensors": b"large"})
    with pytest.raises(InputError, match="org/mamba: the model family 'mamba' is not implemented"):
        locate_model("org/mamba")
    assert hub.downloads == ["config.json"]
