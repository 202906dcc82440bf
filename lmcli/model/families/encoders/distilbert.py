"""DistilBERT: BERT without segments, and with a ReLU layer under its sequence head."""

from lmcli.model.families.family import Family, StoredHead

DISTILBERT = Family(
    model_type="distilbert",
    class_prefix="DistilBert",
    fixed={
        "norm_epsilon": 1e-12,
        "embedding_norm": True,
        "lm_bias": True,
        "transform_before": ("lm",),
        "pooler_activation": "relu",
    },
    keys={
        "vocab_size": ("vocab_size", 30522),
        "width": ("dim", 768),
        "layers": ("n_layers", 6),
        "attention_heads": ("n_heads", 12),
        "mlp_width": ("hidden_dim", 3072),
        "max_length": ("max_position_embeddings", 512),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
        "classifier_dropout": ("seq_classif_dropout", 0.2),
        "tied": ("tie_word_embeddings", True),
    },
    derive=lambda settings, fields: {"transform_activation": fields["activation"]},
    describe=lambda config: {},
    base="distilbert",
    backbone={
        "embeddings.tokens": "embeddings.word_embeddings",
        "embeddings.positions": "embeddings.position_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
        "blocks.{n}.attention.qkv": (
            "transformer.layer.{n}.attention.q_lin",
            "transformer.layer.{n}.attention.k_lin",
            "transformer.layer.{n}.attention.v_lin",
        ),
        "blocks.{n}.attention.out": "transformer.layer.{n}.attention.out_lin",
        "blocks.{n}.attention_norm": "transformer.layer.{n}.sa_layer_norm",
        "blocks.{n}.mlp.up": "transformer.layer.{n}.ffn.lin1",
        "blocks.{n}.mlp.out": "transformer.layer.{n}.ffn.lin2",
        "blocks.{n}.mlp_norm": "transformer.layer.{n}.output_layer_norm",
    },
    heads={
        "lm": StoredHead(
            "ForMaskedLM",
            {
                "transform.dense": "vocab_transform",
                "transform.norm": "vocab_layer_norm",
                "lm_output": "vocab_projector",
                "lm_bias": "vocab_projector.bias",
            },
        ),
        "sequence": StoredHead("ForSequenceClassification", {"pooler": "pre_classifier", "classifier": "classifier"}),
        "token": StoredHead("ForTokenClassification", {"classifier": "classifier"}),
        "span": StoredHead("ForQuestionAnswering", {"classifier": "qa_outputs"}),
        "choice": StoredHead("ForMultipleChoice", {"pooler": "pre_classifier", "classifier": "classifier"}),
    },
    ignored=("position_ids",),
)
