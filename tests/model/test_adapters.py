"""LoRA adapters against peft, in both directions."""

import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from lmcli.data.packing import TokenSequence, pack
from lmcli.errors import InputError
from lmcli.model.families import FAMILIES
from lmcli.model.files.adapter import Adapter
from lmcli.model.files.adapter_writer import AdapterWriter
from lmcli.model.files.folder import load_network, save_network, with_heads
from lmcli.model.init.weights import with_new_heads
from lmcli.model.lora import add_lora, merge_lora, unload_lora
from tests.model import oracle
from tests.model.oracle import LABELS, SPECIAL, assert_same_logits, their_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TASKS = {"sequence": "SEQ_CLS", "token": "TOKEN_CLS", "span": "QUESTION_ANS", None: "FEATURE_EXTRACTION"}


def disturb(model):
    """A fresh adapter changes nothing."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += (0.05 if ".lora_" in name else 0.25) * torch.randn(weight.shape, generator=generator)
    return model.eval()


def their_base(folder, head, **settings):
    config = oracle.transformers.AutoConfig.from_pretrained(folder)
    causal = load_network(folder).config.causal
    labels = {"num_labels": len(LABELS)} if head in ("sequence", "token") else {}
    kind = oracle.auto_class(head, causal, config.model_type)
    return kind.from_pretrained(folder, ignore_mismatched_sizes=True, **labels, **settings)


def their_adapter(tmp_path, family, head, base_head="lm", base_settings=None, prepare=lambda base: None, **settings):
    their_model(family, base_head, **base_settings or {}).save_pretrained(tmp_path / "base")
    prepare(base := their_base(tmp_path / "base", head))
    usual = {"r": 3, "lora_alpha": 7, "target_modules": "all-linear", "task_type": TASKS.get(head)}
    model = disturb(peft.get_peft_model(base, peft.LoraConfig(**usual | settings)))
    model.save_pretrained(tmp_path / "adapter")
    return model


def edit(folder, **entries):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


Q_AND_V = ["q_proj", "v_proj"]
THEIR_CASES = [(family, "lm", {}) for family in FAMILIES]
THEIR_CASES += [
    ("llama", "lm", {"target_modules": [*Q_AND_V, "up_proj"], "task_type": "CAUSAL_LM", "use_rslora": True}),
    ("llama", "lm", {"rank_pattern": {"k_proj": 5, r"^model\.layers\.1\..*": 1}, "alpha_pattern": {"mlp.up_proj": 30}}),
    ("llama", "lm", {"target_modules": Q_AND_V, "layers_to_transform": [1], "modules_to_save": ["norm", "lm_head"]}),
    ("llama", "lm", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    ("llama", "sequence", {"target_modules": Q_AND_V}),
    ("gpt2", "lm", {"target_modules": ["c_proj", "wpe"], "fan_in_fan_out": True, "bias": "all"}),
    ("gpt2", "lm", {"target_modules": ["wte"]}),  # the tied output layer stays as it was
    ("gpt2", "lm", {"target_modules": ["lm_head"]}),
    ("gpt2", "lm", {"target_modules": ["wte", "c_attn"], "ensure_weight_tying": True}),
    ("gpt2", "lm", {"target_modules": ["c_attn"], "modules_to_save": ["wte"]}),
    ("gpt2", "lm", {"target_modules": ["c_attn"], "modules_to_save": ["wte"], "ensure_weight_tying": True}),
    ("gpt2", "sequence", {"target_modules": ["wte", "c_fc"]}),
    ("bert", "sequence", {"target_modules": ["key", "dense"], "base_head": "pooler", "bias": "lora_only"}),
    ("bert", "lm", {"target_modules": ["value"], "modules_to_save": ["cls"]}),
    ("bert", "token", {"base_head": "span", "target_modules": ["query"]}),
    ("bert", "pooler", {"base_head": "pooler", "task_type": "FEATURE_EXTRACTION"}),
    ("roberta", "sequence", {"target_modules": ["query", "value"]}),
    ("distilbert", "span", {"target_modules": ["k_lin", "lin2"]}),
    ("modernbert", None, {}),
    ("t5", "lm", {"target_modules": ["v", "wi_1"], "base_settings": {"feed_forward_proj": "gated-gelu"}}),
    ("t5", "lm", {"target_modules": ["q", "lm_head"], "task_type": "SEQ_2_SEQ_LM"}),
    ("bart", "sequence", {"target_modules": Q_AND_V, "modules_to_save": ["classification_head"]}),
]


def case_name(value):
    return ",".join(value) or "plain" if isinstance(value, dict) else None


@pytest.mark.parametrize(("family", "head", "settings"), THEIR_CASES, ids=case_name)
def test_their_adapter_gives_their_outputs(tmp_path, family, head, settings):
    model = their_adapter(tmp_path, family, head, **settings)
    network = Adapter(tmp_path / "adapter").network()
    assert network.config.heads == ((head,) if head else ())
    assert_same_logits(network, model, head)


def test_their_adapter_may_have_grown_the_vocabulary(tmp_path):
    model = their_adapter(tmp_path, "gpt2", "lm", prepare=lambda base: base.resize_token_embeddings(64))
    network = Adapter(tmp_path / "adapter").network()
    assert (network.config.vocab_size, network.config.tied) == (64, True)
    assert_same_logits(network, model, "lm")


def test_labels_come_from_a_config_beside_the_adapter_and_never_from_a_head_of_another_size(tmp_path):
    base = {"id2label": {0: "similarity"}, "problem_type": "regression"}
    their_adapter(tmp_path, "bert", "sequence", "sequence", base)
    config = Adapter(tmp_path / "adapter").network().config
    assert (config.labels, config.problem) == (("LABEL_0", "LABEL_1", "LABEL_2"), "single_label_classification")
    (tmp_path / "adapter" / "config.json").write_text(json.dumps({"id2label": dict(enumerate(LABELS))}))
    config = Adapter(tmp_path / "adapter").network().config
    assert (config.labels, config.problem) == (LABELS, "single_label_classification")


def our_adapter(folder, trained, head, base, earlier=None, **changes):
    config = replace(with_heads(trained.config, (head,), LABELS * (head in ("sequence", "token"))), **changes)
    network, known = with_new_heads(trained, config, 0), trained.state_dict()
    new = {name for name in network.state_dict() if name not in known or name.startswith("classifier.")}
    add_lora(network, 4, 0, torch.float32, new)
    disturb(network)
    folder.mkdir()
    (folder / "lmcli.json").write_text(json.dumps(MANIFEST))
    AdapterWriter(base, earlier, 4).save(network, folder, SPECIAL)
    return network


MANIFEST = {"kind": "adapter", "settings": {}, "inputs": {}, "result": {}, "finished": True}
MANIFEST |= {"format_version": 1, "started": 0.0}


def assert_all_agree(tmp_path, network, head):
    """peft with the adapter, and lmcli with the factors, the adapter and the merged folder."""
    model = peft.PeftModel.from_pretrained(their_base(tmp_path / "base", head), tmp_path / "ours").eval()
    assert_same_logits(network, model, head)
    assert_same_logits(Adapter(tmp_path / "ours").network(), model, head)
    merge_lora(network)
    assert_same_logits(network, model, head)
    unload_lora(network)
    save_network(network, tmp_path / "merged", SPECIAL)
    assert_same_logits(load_network(tmp_path / "merged"), model, head)


OUR_CASES = [(family, "lm", head) for family in FAMILIES for head in ("lm", "sequence")]
OUR_CASES += [
    ("bert", "lm", "choice"),
    ("bert", "pooler", "lm"),
    ("roberta", "sequence", "token"),
    ("gpt2", "lm", "span"),
]


@pytest.mark.parametrize(("family", "base_head", "head"), OUR_CASES)
def test_our_adapter_gives_our_outputs_in_peft(tmp_path, family, base_head, head):
    their_model(family, base_head).save_pretrained(base := tmp_path / "base")
    network = our_adapter(tmp_path / "ours", load_network(base), head, base)
    if head == base_head:
        assert all(".lora_" in name for name in load_file(tmp_path / "ours" / "adapter_model.safetensors"))
    assert_all_agree(tmp_path, network, head)


@pytest.mark.parametrize(
    ("before", "head"), [("first", "sequence"), ("normed_mean", "sequence"), ("normed_mean", "token")]
)
def test_a_pooling_block_is_added_or_kept_or_dropped(tmp_path, before, head):
    trained = oracle.our_network("bert", ("sequence",))
    trained.config = replace(trained.config, pooling=before)
    save_network(trained, base := tmp_path / "base", SPECIAL)
    pooling = "normed_mean" if head == "sequence" else "first"
    assert_all_agree(tmp_path, our_adapter(tmp_path / "ours", load_network(base), head, base, pooling=pooling), head)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["c_attn", "wte"], "bias": "all", "use_rslora": True},
        {"target_modules": ["c_fc"], "modules_to_save": ["attn.c_proj"]},
    ],
    ids=case_name,
)
def test_an_adapter_that_is_trained_onward_is_taken_into_the_new_one(tmp_path, settings):
    their_adapter(tmp_path, "gpt2", "lm", **settings)
    earlier = Adapter(tmp_path / "adapter")
    assert_all_agree(tmp_path, our_adapter(tmp_path / "ours", earlier.network(), "lm", earlier.base, earlier), "lm")


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_the_factors_get_pefts_gradients(tmp_path, family):
    their_model(family, "lm").save_pretrained(base := tmp_path / "base")
    network = our_adapter(tmp_path / "ours", load_network(base), "lm", base)
    model = peft.PeftModel.from_pretrained(their_base(base, "lm"), tmp_path / "ours", is_trainable=True).eval()
    ((ids, _),), rows = oracle.ragged_batch(network.config, [9]), np.array([2, 5, 8])
    targets = torch.tensor([7, 8, 9])
    network.lm_loss(network(pack([TokenSequence(ids, rows)])), targets).backward()
    logits = oracle.their_logits.__wrapped__(model, "lm", [(ids, 0 * ids)])
    torch.nn.functional.cross_entropy(logits[rows], targets, reduction="sum").backward()
    assert all((weight.grad is not None) == (".lora_" in name) for name, weight in network.named_parameters())
    for weight in filter(lambda weight: weight.requires_grad, network.parameters()):
        weight.data = weight.grad
    AdapterWriter(base, None, 4).save(network, tmp_path / "gradients", SPECIAL)
    wanted = {name.replace(".default", ""): own.grad for name, own in model.named_parameters() if own.requires_grad}
    found = load_file(tmp_path / "gradients" / "adapter_model.safetensors")
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"use_dora": True}, "use_dora = true is not implemented"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa" is not implemented'),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication = .* is not implemented"),
        ({"a_future_variant": {"on": 1}}, "a_future_variant = .* is not implemented"),
        ({"peft_type": "IA3"}, "only LORA is implemented"),
        ({"r": "3"}, 'is damaged: r cannot be "3"'),
        ({"r": 4}, "has the rank 3, where adapter_config.json says 4"),
        ({"rank_pattern": {"(": 3}}, "rank_pattern must give a number for each regular expression"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "its base model cannot be used: /no/such/base: there is no"),
        ({"task_type": "SEQ_CLS", "auto_mapping": None}, "neither it nor its base holds all of that head's weights"),
        ({"task_type": "SPEECH", "auto_mapping": None}, "a llama model has no head for SPEECH"),
    ],
    ids=case_name,
)
def test_an_adapter_that_cannot_be_applied_exactly_is_refused(tmp_path, entries, cause):
    their_adapter(tmp_path, "llama", "lm")
    edit(tmp_path / "adapter", **entries)
    with pytest.raises(InputError, match=cause):
        Adapter(tmp_path / "adapter").network()


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"intermediate_size": 48}, "It was made for another model"),
        ("llama", {"num_hidden_layers": 1}, r"holds model.layers.1.*, which is no part of a llama model"),
        ("gpt2", {}, "which is no part of a gpt2 model"),
    ],
    ids=case_name,
)
def test_an_adapter_for_another_base_is_refused(tmp_path, family, settings, cause):
    their_adapter(tmp_path, "llama", "lm", task_type="CAUSAL_LM")
    their_model(family, "lm", **settings).save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match=cause):
        Adapter(tmp_path / "adapter").network()


def test_two_stacks_cannot_have_token_tables_of_their_own(tmp_path):
    their_adapter(tmp_path, "t5", "lm", target_modules=["embed_tokens"])
    with pytest.raises(InputError, match="token tables of their own"):
        Adapter(tmp_path / "adapter").network()


def test_damaged_or_pickled_weights_are_refused(tmp_path):
    their_adapter(tmp_path, "llama", "lm")
    tensors = load_file(path := (folder := tmp_path / "adapter") / "adapter_model.safetensors")
    save_file({name: own.clone() for name, own in list(tensors.items())[1:]}, path)
    with pytest.raises(InputError, match="needs the two matrices"):
        Adapter(folder)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged or cut short"):
        Adapter(folder)
    path.rename(folder / "adapter_model.bin")
    with pytest.raises(InputError, match="stored only as a pickle"):
        Adapter(folder)
