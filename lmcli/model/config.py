"""The settings that make the one transformer a BERT, a GPT, a Llama or a T5."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from lmcli.errors import InputError

# "pooler" alone is BERT's stored pooler with nothing above it; "span" is extractive QA's start and end;
# "choice" gives each option's sequence one score.
Head = Literal["lm", "nsp", "pooler", "sequence", "token", "span", "choice"]
CLASSIFIER_HEADS: tuple[Head, ...] = ("sequence", "token", "span", "choice")
# What a sequence head's outputs mean, as config.json spells it.
Problem = Literal["single_label_classification", "multi_label_classification", "regression"]
Kind = Literal["encoder", "decoder", "encoder-decoder"]
Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh"]
MEAN_GAIN = 1024.0  # of the mean over the first token, in `normed_mean` pooling. More could overflow fp16


class RotaryScaling(NamedTuple):
    """Llama 3's: a pair of channels is slowed by `factor` if it turns under `low` times in `trained_length` positions.

    One that turns over `high` times keeps its speed, and those between are blended.
    """

    factor: float
    low: float
    high: float
    trained_length: int


@dataclass(frozen=True)
class ModelConfig:
    family: str  # transformers' `model_type`
    vocab_size: int
    width: int
    layers: int
    attention_heads: int
    key_value_heads: int
    head_size: int
    mlp_width: int
    max_length: int  # usable positions

    causal: bool = False  # like `layers`, it describes the decoder where there are two stacks
    encoder_layers: int = 0  # of a stack before this one, which the blocks here attend to
    decoder_start: int = 0  # the id that such a decoder reads first
    shared_layers: bool = False  # one block serves as every layer
    windows: tuple[int | None, ...] = ()  # for each layer, how far a token sees to either side; () is no limit
    rotary_bases: tuple[float, ...] = ()  # for each layer
    rotary_scaling: RotaryScaling | None = None
    learned_positions: bool = True  # unless they are rotary
    position_offset: int = 0  # RoBERTa's table starts after its pad id
    position_bias: Literal["distance", "disentangled"] | None = None  # added to attention's scores
    position_buckets: int = 0  # that the bias sorts distances into; disentangled: of each direction, or 0 for none
    max_distance: int = 0  # from which they all share the last bucket
    attention_scale: float | None = None  # None: 1 / sqrt(head_size)
    scaled_embeddings: bool = False  # tokens are multiplied by sqrt(width)
    embedding_width: int = 0  # of the tables, if a projection leads from them to `width`
    segment_count: int = 0

    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-5
    pre_norm: bool = False  # a pre-norm stack also ends with a norm
    embedding_norm: bool = False  # with pre_norm, it stands in for the first block's attention norm
    qk_norm: bool = False  # each head's queries and keys are normed before they are rotated
    activation: Activation = "gelu"
    gated: bool = False
    norm_bias: bool = True
    attention_bias: bool = True
    qkv_bias_only: bool = False  # attention's output has none
    mlp_bias: bool = True

    dropout: float = 0.0  # on embeddings and residual branches
    attention_dropout: float = 0.0
    mlp_dropout: float = 0.0  # after the activation
    classifier_dropout: float = 0.0

    heads: tuple[Head, ...] = ()
    labels: tuple[str, ...] = ()  # of a sequence or token head
    tied: bool = True
    lm_bias: bool = False
    scaled_output: bool = False  # the output layer's input is divided by sqrt(width)
    transform_before: tuple[Head, ...] = ()  # the heads that read through a dense, activation, norm layer
    transform_activation: Activation = "gelu"
    transform_bias: bool = True
    pooler_activation: Activation | None = None  # None: the family has no pooler
    pooling: Literal["first", "last", "mean", "normed_mean"] = "first"
    sequence_bias: bool = True
    bilstm_width: int = 0  # of each direction. A BiLSTM stands in for the family's own layers under the classifier

    # Entries of config.json that change no computation here and are written back as they came.
    extra: dict[str, Any] = field(default_factory=dict, compare=False)
    generation: dict[str, Any] = field(default_factory=dict, compare=False)  # as in generation_config.json

    def __post_init__(self) -> None:
        sizes = (
            "vocab_size",
            "width",
            "layers",
            "attention_heads",
            "key_value_heads",
            "head_size",
            "mlp_width",
        )
        for name in (*sizes, "max_length"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise InputError(f"a model's {name} must be a whole number above 0, not {value!r}.")
        if self.attention_heads % self.key_value_heads:
            raise InputError(f"{self.attention_heads} heads cannot share {self.key_value_heads} key/value heads.")
        if self.rotary_bases and self.head_size % 2:
            raise InputError(f"rotary positions need an even head size, not {self.head_size}.")
        if self.position_bias == "distance" and not 2 <= self.position_buckets // 2 < self.max_distance:
            raise InputError(f"distances up to {self.max_distance} do not fill {self.position_buckets} buckets.")
        if self.position_bias == "disentangled" and self.position_buckets // 2 + 1 >= self.max_distance:
            raise InputError(f"distances up to {self.max_distance} do not fill {self.position_buckets} buckets.")
        if self.decoder_start >= self.vocab_size:
            raise InputError(f"the decoder's first token, {self.decoder_start}, is not in the vocabulary.")
        for name in ("dropout", "attention_dropout", "mlp_dropout", "classifier_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 0 and under 1, not {getattr(self, name)}.")

    def with_dropout(self, rate: float | None) -> Self:
        if rate is None:
            return self
        inner = rate if self.encoder_layers else 0.0  # the other families have no such setting
        return replace(self, dropout=rate, attention_dropout=rate, mlp_dropout=inner, classifier_dropout=rate)

    @property
    def kind(self) -> Kind:
        return "encoder-decoder" if self.encoder_layers else "decoder" if self.causal else "encoder"

    @property
    def encoder(self) -> Self | None:
        """The first of two stacks."""
        if not self.encoder_layers:
            return None
        return replace(self, layers=self.encoder_layers, encoder_layers=0, causal=False)

    @property
    def block_count(self) -> int:
        return 1 if self.shared_layers else self.layers

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def has_position_table(self) -> bool:
        return self.learned_positions and not self.rotary_bases

    @property
    def longest(self) -> float:
        """A model that knows only distances takes any length; `max_length` is then what it was trained on."""
        return self.max_length if self.learned_positions or self.rotary_bases else math.inf

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def pooled_rows(self, length: int) -> np.ndarray:
        """The rows of a sequence that a sequence or choice head reads."""
        if self.pooling in ("mean", "normed_mean") or self.bilstm_width:
            return np.arange(length)
        return np.array([0 if self.pooling == "first" else length - 1])

    @property
    def can_norm_mean(self) -> bool:
        """Whether it has BERT's sequence head, which a pooling block can make read the mean.

        That block needs weights of its own, and a position bias would keep it from attending to all tokens alike.
        """
        is_unfit = self.causal or self.bilstm_width or self.shared_layers or self.position_bias
        return "sequence" in self.heads and self.pooler_activation == "tanh" and not is_unfit

    @property
    def classifier(self) -> Head | None:
        """The one head that fine-tuning gave it."""
        return next((head for head in CLASSIFIER_HEADS if head in self.heads), None)

    @property
    def problem(self) -> Problem:
        stated = self.extra.get("problem_type")
        if stated in ("multi_label_classification", "regression"):
            return stated
        return "regression" if len(self.labels) == 1 else "single_label_classification"

    @property
    def scores_options(self) -> bool:
        """A decoder does so through a sequence head with one output."""
        return "choice" in self.heads or ("sequence" in self.heads and self.extra.get("finetuning_task") == "choice")

    @property
    def _family_heads(self) -> set[Head]:
        """The heads that read through the family's layers, of which "choice" has those of "sequence"."""
        heads = set(self.heads) - set(CLASSIFIER_HEADS if self.bilstm_width else ())
        return {"sequence" if head == "choice" else head for head in heads}

    @property
    def has_pooler(self) -> bool:
        return self.pooler_activation is not None and bool({"pooler", "nsp", "sequence"} & self._family_heads)

    @property
    def has_transform(self) -> bool:
        return bool(set(self.transform_before) & self._family_heads)
