"""The one transformer behind the padded inputs and the named outputs that ONNX's users expect."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmcli.kernels.attention.bias import PositionBias, add_disentangled, distance_index
from lmcli.kernels.attention.layout import Layout
from lmcli.kernels.attention.spans import Spans
from lmcli.model.files.sentence_modules import SentenceModules
from lmcli.model.inputs import Inputs
from lmcli.model.network import Network

# For each task, the name and the dynamic axes of each output, as optimum has them.
_TEXTS, _TOKENS = ("batch_size",), ("batch_size", "sequence_length")
OUTPUTS: dict[str, dict[str, tuple[str, ...]]] = {
    "classify": {"logits": _TEXTS},
    "ner": {"logits": _TOKENS},
    "tag": {"logits": _TOKENS},
    "qa": {"start_logits": _TOKENS, "end_logits": _TOKENS},
    "choice": {"logits": ("batch_size", "num_choices")},
    "mlm": {"logits": _TOKENS},
    "embed": {"last_hidden_state": _TOKENS, "sentence_embedding": _TEXTS},
}
_UNSEEN = -1e30  # finite, or padding whose window holds no token would turn to NaN


@dataclass(frozen=True)
class PaddedPlan:
    """Attention over sequences of one length, in operators that every runtime has."""

    mask: Tensor  # [sequences, 1, queries or 1, length]
    distances: Tensor  # [sequences, queries, length]: a key's position less the query's

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        seed: Tensor | None,
        scale: float,
        bias: PositionBias | None,
    ) -> Tensor:
        def block(rows: Tensor) -> Tensor:
            return rows.reshape(self.mask.shape[0], -1, *rows.shape[1:])

        q, k, v = block(q), block(k), block(v)
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * scale + self.mask
        if bias is not None and bias.by_distance is not None:
            scores = scores + bias.by_distance.T[distance_index(self.distances, bias.by_distance)].permute(0, 3, 1, 2)
        if bias is not None and bias.columns is not None:
            by_query, by_key = (None if t is None else block(t).transpose(1, 2) for t in (bias.by_query, bias.by_key))
            scores = cast(Tensor, add_disentangled(scores, self.distances, by_query, by_key, bias.columns))
        return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2).flatten(0, 1)


def _layout(is_token: Tensor, queries: Tensor, keys: Tensor, window: int | None) -> Layout:
    """`queries` and `keys` are positions, in a row for each sequence."""
    seen, distances = is_token[:, None, :], keys[:, None, :] - queries[:, :, None]
    if window is not None:
        seen = seen & (distances.abs() <= window)
    plan = PaddedPlan(torch.where(seen, 0.0, _UNSEEN)[:, None], distances)
    # Spans are made on the host from the lengths, which a graph cannot know. Only other plans read them.
    return Layout("padded", queries.numel(), keys.numel(), cast(Spans, None), plan)


def _mean(hidden: Tensor, mask: Tensor) -> Tensor:
    weights = mask[:, :, None].float()
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)


def _pooled(hidden: Tensor, mask: Tensor, modules: SentenceModules) -> Tensor:
    if modules.pooling == "max":
        vectors = hidden.masked_fill(mask[:, :, None] == 0, _UNSEEN).amax(1)
    else:
        counted = mask.cumsum(1)
        is_read = {"cls": counted == 1, "last": counted == counted[:, -1:]}.get(modules.pooling)
        vectors = _mean(hidden, mask if is_read is None else mask * is_read)
    return functional.normalize(vectors) if modules.normalises else vectors


class PaddedNetwork(nn.Module):
    """Inputs are [batch, length], or [batch, options, length] for `choice`. Padding may be on either side."""

    def __init__(self, network: Network, task: str, takes_segments: bool, modules: SentenceModules):
        super().__init__()
        self.network, self.task, self.sentence_modules = network, task, modules
        self.input_names = ["input_ids", "attention_mask", *["token_type_ids"] * takes_segments]
        self.input_axes = ("batch_size", *["num_choices"] * (task == "choice"), "sequence_length")
        self.eval()

    def _hidden(self, ids: Tensor, mask: Tensor, segments: Tensor, first_only: bool) -> Tensor:
        """[sequences, length, width], or each sequence's first token alone."""
        config, is_token = self.network.config, mask != 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        windows = [config.window(layer) for layer in range(config.layers)]
        by_window = {window: _layout(is_token, positions, positions, window) for window in dict.fromkeys(windows)}
        layouts, rows = [by_window[window] for window in windows], None
        if first_only:
            rows = torch.arange(ids.shape[0]) * ids.shape[1] + mask.float().argmax(1)
            layouts[-1] = _layout(is_token, torch.zeros_like(rows)[:, None], positions, windows[-1])
        segments = segments.clamp(max=max(config.segment_count - 1, 0))
        hidden = self.network.transformer(Inputs(ids.flatten(), segments.flatten(), positions.flatten(), rows, layouts))
        return hidden if first_only else hidden.reshape(*ids.shape, config.width)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        network, task = self.network, self.task
        given = (input_ids, attention_mask, torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids)
        ids, mask, segments = (part.flatten(0, -2) for part in given)
        if task in ("classify", "choice"):
            first_only = network.config.pooling == "first"
            hidden = self._hidden(ids, mask, segments, first_only)
            pooled = hidden if first_only else _mean(hidden, mask)
            if network.config.pooling == "normed_mean":
                pooled = network.normed_mean(pooled, _pooled(hidden, mask, SentenceModules("cls")))
            logits = network.pooled_logits(pooled)
            return (logits.reshape(input_ids.shape[:2]) if task == "choice" else logits,)
        hidden = self._hidden(ids, mask, segments, first_only=False)
        if task == "embed":
            return hidden, _pooled(hidden, mask, self.sentence_modules)
        logits = network.lm_logits(hidden) if task == "mlm" else network.token_logits(hidden)
        return (logits[:, :, 0], logits[:, :, 1]) if task == "qa" else (logits,)
