"""Small random models of the families that cannot be pretrained here, with heads that the Triton kernels take."""

from dataclasses import replace

from lmcli.data.tokenizer import Tokenizer
from lmcli.model.families import config_from_json
from lmcli.model.files.folder import save_network
from lmcli.model.init.weights import new_network

_ENCODER = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 128}
SHAPES = {
    # Flan-T5's activation. With the first T5's ReLU, rounding to bf16 alone moves a gradient by 4%.
    "t5": {
        "feed_forward_proj": "gated-gelu",
        "d_model": 128,
        "num_heads": 2,
        "num_layers": 2,
        "d_ff": 128,
        "relative_attention_max_distance": 20,
    },
    "mpnet": _ENCODER,
    "deberta-v2": _ENCODER
    | {
        "relative_attention": True,
        "pos_att_type": ["c2p", "p2c"],
        "position_buckets": 8,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "position_biased_input": False,
    },
}


def random_network(family, vocabulary, dropout=0.0):
    config = config_from_json({"model_type": family, "vocab_size": vocabulary, **SHAPES[family]})
    return new_network(replace(config, heads=("lm",)).with_dropout(dropout), "paper", seed=0)


def write_random_model(folder, family, tokenizer_folder):
    tokenizer = Tokenizer.load(tokenizer_folder)
    save_network(random_network(family, tokenizer.vocab_size, dropout=0.1), folder, tokenizer.special)
    tokenizer.save(folder)
    return folder
