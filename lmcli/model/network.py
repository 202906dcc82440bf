"""The transformer with the heads that its config names."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lmcli.data.packing import Packed
from lmcli.errors import LmcliError
from lmcli.kernels.dropout import dropout
from lmcli.kernels.linear import linear
from lmcli.kernels.loss.sampled import Candidates, sampled_cross_entropy
from lmcli.kernels.loss.target_scores import score_targets, score_whole_rows
from lmcli.kernels.transfer import to_device
from lmcli.model.cache import KeyValueCache
from lmcli.model.classifiers import BiLstm, Classifier
from lmcli.model.config import MEAN_GAIN, Head, ModelConfig
from lmcli.model.inputs import prepare_inputs
from lmcli.model.layers import ACTIVATIONS, Linear, make_norm
from lmcli.model.transformer import Transformer

T = TypeVar("T")


class NanOutputError(LmcliError):
    def __init__(self) -> None:
        super().__init__("the model's outputs are NaN: its weights are damaged, or it needs --precision fp32.")


def _head(method: Callable[..., T]) -> Callable[..., T]:
    """Outside training a head runs in fp32: in bf16, GPT-2's logits of about -100 would be rounded to halves."""

    @wraps(method)
    def in_its_precision(network: "Network", hidden: Tensor, *arguments: Any) -> T:
        if network.training or network.compute_dtype == torch.float32:
            return method(network, hidden, *arguments)
        with torch.autocast(hidden.device.type, enabled=False):
            return method(network, hidden.float(), *arguments)

    return in_its_precision


class HeadTransform(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.dense = Linear(config.width, config.table_width, bias=config.transform_bias)
        self.activation = ACTIVATIONS[config.transform_activation]
        self.norm = make_norm(config, config.table_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(x)))


class Network(nn.Module):
    """Calling it on a packed batch gives the hidden states of the rows that are read; a head takes those."""

    def __init__(self, config: ModelConfig):
        super().__init__()
        self.config = config
        self.attention_backend = "torch"
        self.compute_dtype = torch.float32
        self.compiled_forward: Callable[[Packed], Tensor] | None = None  # set during a compiled training pass
        self.run_sharded: Callable[[Callable[[], Any]], Any] | None = None  # if set, inference must go through it
        self.is_int8 = False
        self.int8_output: nn.Module | None = None  # stands in for the output layer
        width, heads = config.width, config.heads
        self.transformer = Transformer(config)
        if config.has_transform:
            self.transform = HeadTransform(config)
        if config.has_pooler:
            self.pooler = Linear(width, width)
        if "lm" in heads and not config.tied:
            self.lm_output = Linear(config.table_width, config.vocab_size, bias=False)
        self.lm_bias = nn.Parameter(torch.zeros(config.vocab_size)) if "lm" in heads and config.lm_bias else None
        if "nsp" in heads:
            self.nsp = Linear(width, 2)
        if head := config.classifier:
            if config.bilstm_width:
                self.bilstm = BiLstm(width, config.bilstm_width)
            outputs = {"span": 2, "choice": 1}.get(head, len(config.labels))
            has_bias = head != "sequence" or config.sequence_bias or config.bilstm_width > 0
            self.classifier = Classifier(2 * config.bilstm_width or width, outputs, bias=has_bias)

    @property
    def device(self) -> torch.device:
        return self.transformer.embeddings.tokens.weight.device

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def place(self, device: torch.device | None, compute_dtype: torch.dtype, attention_backend: str) -> Self:
        """Weights stay in fp32; products run in `compute_dtype` inside `autocast()`. With no device, none move."""
        self.compute_dtype = compute_dtype
        self.attention_backend = attention_backend
        return self.to(device)

    def for_inference(self) -> Self:
        """Give up training, and cast the blocks' matrices once. Autocast would cast them again for each new token."""
        for module in self.transformer.modules():
            if isinstance(module, Linear):
                module.to(self.compute_dtype)
        return self.requires_grad_(False).eval()

    def autocast(self) -> torch.autocast:
        if self.compute_dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        # Its cache of cast weights would outlive a step if this lay within another autocast, such as a host's.
        return torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False)

    def tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

    def forward(
        self,
        packed: Packed,
        past: KeyValueCache | None = None,
        slots: np.ndarray | None = None,
        encoded: KeyValueCache | None = None,
    ) -> Tensor:
        if self.compiled_forward is not None:
            return self.compiled_forward(packed)
        place = self.device, self.attention_backend
        return self.transformer(prepare_inputs(packed, self.config, *place, past, slots, encoded))

    def encode(self, source: Packed) -> Tensor:
        """The states of the first stack, which may be the only one."""
        if (config := self.config.encoder) is None:
            return self(source)
        return self.transformer.encode(prepare_inputs(source, config, self.device, self.attention_backend))

    def _features(self, hidden: Tensor, head: Head) -> Tensor:
        if head == "lm" and self.config.scaled_output:
            hidden = hidden * self.config.width**-0.5
        if head in self.config.transform_before:
            hidden = self.transform(hidden)
        if head in ("nsp", "sequence") and self.config.pooler_activation:
            hidden = ACTIVATIONS[self.config.pooler_activation](self.pooler(hidden))
        if head in ("sequence", "token"):
            hidden = dropout(hidden, self.config.classifier_dropout * self.training)
        return hidden

    def lm_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        output = self.transformer.embeddings.tokens if self.config.tied else self.lm_output
        return self._features(hidden, "lm"), output.weight, self.lm_bias

    @_head
    def lm_logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], so only for a few rows; `lm_loss` and `lm_scores` take any number."""
        features, weight, bias = self.lm_operands(hidden)
        return linear(features, weight, bias).float() if self.int8_output is None else self.int8_output(features)

    def lm_loss(
        self, hidden: Tensor, targets: Tensor, is_filled: bool = False, candidates: Candidates | None = None
    ) -> Tensor:
        """A filled batch has rows with `NO_TARGET`. `candidates` stand in for the vocabulary."""
        if candidates is not None:
            return sampled_cross_entropy(*self.lm_operands(hidden), targets, candidates)
        from lmcli.kernels.loss.operator import (
            summed_cross_entropy,
        )  # registers an operator, which `predict` need not wait for

        return summed_cross_entropy(*self.lm_operands(hidden), targets, self.compute_dtype if is_filled else None)

    @_head
    def lm_scores(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.int8_output is not None:
            return score_whole_rows(self.lm_logits, hidden, targets)
        return score_targets(*self.lm_operands(hidden), targets)

    @_head
    def nsp_logits(self, first_rows: Tensor) -> Tensor:
        """[sequences, 2]: is next, is random."""
        return self.nsp(self._features(first_rows, "nsp")).float()

    def _bilstm_states(self, hidden: Tensor, packed: Packed) -> Tensor:
        rate = self.config.classifier_dropout * self.training
        return dropout(self.bilstm.over_rows(dropout(hidden, rate), packed.row_offsets), rate)

    @_head
    def token_logits(self, hidden: Tensor, packed: Packed | None = None) -> Tensor:
        if self.config.bilstm_width:
            if packed is None:
                raise ValueError("a BiLSTM needs the packed batch, to know where sequences end")
            return self.classifier(self._bilstm_states(hidden, packed))
        return self.classifier(self.token_features(hidden)).float()

    @_head
    def token_features(self, hidden: Tensor) -> Tensor:
        """[rows, width], as the classifier gets them."""
        return self._features(hidden, "span" if "span" in self.config.heads else "token")

    def _bags(self, hidden: Tensor, packed: Packed, mode: str) -> Tensor:
        rows, starts = torch.arange(len(hidden), device=self.device), self.tensor(packed.row_offsets[:-1])
        return functional.embedding_bag(rows, hidden.float(), starts, mode=mode)

    def max_of_rows(self, hidden: Tensor, packed: Packed) -> Tensor:
        return self._bags(hidden, packed, "max")

    def mean_of_rows(self, hidden: Tensor, packed: Packed) -> Tensor:
        """[sequences, width], added in a fixed order, which `index_add` on a GPU does not keep."""
        if not hidden.requires_grad:  # a bag's backward pass would wait for the GPU
            return self._bags(hidden, packed, "mean")
        counts = self.tensor(np.diff(packed.row_offsets))
        owners = self.tensor(np.repeat(np.arange(len(counts)), np.diff(packed.row_offsets)))
        belongs = owners == torch.arange(len(counts), device=self.device)[:, None]
        with torch.autocast(self.device.type, enabled=False):  # a sum of hundreds of rows overflows fp16
            return belongs.float() @ hidden.float() / counts[:, None].clamp(min=1)

    @_head
    def sequence_logits(self, hidden: Tensor, packed: Packed) -> Tensor:
        if self.config.bilstm_width:
            return self.classifier(self.mean_of_rows(self._bilstm_states(hidden, packed), packed))
        return self.classifier(self.sequence_features(hidden, packed)).float()

    @_head
    def sequence_features(self, hidden: Tensor, packed: Packed) -> Tensor:
        """[sequences, width], as the classifier gets them."""
        if self.config.pooling == "mean":
            hidden = self.mean_of_rows(hidden, packed)
        elif self.config.pooling == "normed_mean":
            firsts = hidden.index_select(0, self.tensor(packed.row_offsets[:-1]))
            hidden = self.normed_mean(self.mean_of_rows(hidden, packed), firsts)
        return self._features(hidden, "sequence")

    def normed_mean(self, means: Tensor, firsts: Tensor) -> Tensor:
        return functional.layer_norm(MEAN_GAIN * means + firsts, (self.config.width,), eps=self.config.norm_epsilon)

    def pooled_logits(self, pooled: Tensor) -> Tensor:
        return self.classifier(self._features(pooled, "sequence")).float()
