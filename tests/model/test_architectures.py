from dataclasses import replace

import pytest
import torch
import transformers

from lmcli.errors import InputError
from lmcli.model.architectures import SIZES, new_config, template_style
from lmcli.model.families import config_from_json
from lmcli.model.network import Network

LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}


def sized(arch, size="tiny", **options):
    layers, width = SIZES[size]
    defaults = {"vocab_size": 30522, "layers": layers, "width": width, "max_length": 512, "heads": ("lm",)}
    return new_config(arch, **defaults | options)


@pytest.mark.parametrize(
    ("arch", "size", "heads", "class_name", "settings", "millions"),
    [
        ("bert", "base", ("lm", "nsp"), "BertForPreTraining", {}, 110),
        ("bert", "base", ("lm",), "BertForMaskedLM", {}, 110),
        ("bert", "large", ("lm", "nsp"), "BertForPreTraining", LARGE | {"intermediate_size": 4096}, 336),
        ("gpt1", "base", ("lm",), "OpenAIGPTLMHeadModel", {}, 117),
        ("gpt1", "large", ("lm",), "OpenAIGPTLMHeadModel", LARGE, 344),
    ],
)
def test_sizes_are_the_published_models(arch, size, heads, class_name, settings, millions):
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        theirs = model_class(model_class.config_class(**settings))
        ours = Network(sized(arch, size, vocab_size=theirs.config.vocab_size, heads=heads, dropout=0.1))
    assert ours.parameter_count == theirs.num_parameters()
    assert round(ours.parameter_count / 1e6) == millions
    assert replace(ours.config, heads=()) == config_from_json(theirs.config.to_dict())


def test_modernbert_has_the_published_pattern():
    published = transformers.ModernBertConfig(classifier_pooling="mean").to_dict()
    ours = sized("modernbert", "base", layers=22, vocab_size=50368, max_length=8192, heads=())
    assert ours == config_from_json(published)


def test_llama_is_tied_with_an_mlp_of_eight_thirds():
    configs = [sized("llama", size) for size in SIZES]
    assert [config.mlp_width for config in configs] == [320, 704, 1344, 2048, 2752]
    assert all(config.tied and config.head_size == 64 for config in configs)


@pytest.mark.parametrize(
    ("arch", "causal", "style", "pooling"),
    [
        ("bert", None, "bert", "first"),
        ("bert", True, "decoder", "last"),
        ("modernbert", False, "encoder", "mean"),
        ("gpt1", None, "decoder", "last"),
        ("llama", True, "decoder", "last"),
    ],
)
def test_template_and_pooling_follow_the_direction(arch, causal, style, pooling):
    config = sized(arch, causal=causal)
    assert (template_style(config), config.pooling) == (style, pooling)


@pytest.mark.parametrize(
    ("arch", "options", "message"),
    [
        ("t5", {}, "no architecture 't5'"),
        ("llama", {"causal": False}, "left to right only"),
        ("modernbert", {"causal": True}, "both directions"),
        ("modernbert", {"heads": ("lm", "nsp")}, "next-sentence"),
        ("bert", {"heads": ("lm", "nsp"), "causal": True}, "next-sentence"),
        ("bert", {"width": 100}, "multiple of 64"),
        ("bert", {"attention_heads": 3}, "into 3 heads"),
        ("bert", {"attention_heads": 0}, "into 0 heads"),
        ("llama", {"width": 12, "attention_heads": 4}, "even head size"),
        ("gpt1", {"layers": 0}, "layers must be"),
        ("gpt1", {"dropout": 1.0}, "dropout must be"),
    ],
)
def test_impossible_combinations_are_refused(arch, options, message):
    with pytest.raises(InputError, match=message):
        sized(arch, **options)
