"""From a step's logits to its tokens. The logits stay on their device."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmcli.kernels.transfer import to_device
from lmcli.model.generation.decoding import Decoding
from lmcli.model.network import NanOutputError

_BLOCK = 128


class Row(NamedTuple):
    """The text that a row of logits continues."""

    ids: list[int]  # all that the decoder was given and has written
    written: int
    limit: int


def _places(tokens_by_row: Iterable[Iterable[int]], device: torch.device) -> tuple[Tensor, ...]:
    pairs = [(row, token) for row, tokens in enumerate(tokens_by_row) for token in tokens]
    return to_device(np.array(pairs, np.int64).reshape(-1, 2), device).unbind(1)


def _banned(row: Row, decoding: Decoding) -> list[int]:
    ids, size = row.ids, decoding.no_repeat_ngram
    banned = list(decoding.end_ids) if row.written < decoding.min_new_tokens else []
    if size:
        begun = ids[len(ids) - size + 1 :]
        banned += [ids[end] for end in range(size - 1, len(ids)) if ids[end - size + 1 : end] == begun]
    return banned


def _forced(row: Row, decoding: Decoding) -> tuple[int, ...]:
    last = decoding.forced_last if row.written == row.limit - 1 else ()
    return last or (() if row.written else decoding.forced_first)


def constrain(scores: Tensor, rows: Sequence[Row], decoding: Decoding) -> Tensor:
    """Penalise, ban and force tokens, in place."""
    if (penalty := decoding.repetition_penalty) != 1:
        seen = _places((set(row.ids) for row in rows), scores.device)
        scores[seen] = torch.where((own := scores[seen]) < 0, own * penalty, own / penalty)
    if any(banned := [_banned(row, decoding) for row in rows]):
        scores[_places(banned, scores.device)] = -math.inf
    if any(forced := [_forced(row, decoding) for row in rows]):
        places = _places(forced, scores.device)
        scores.index_fill_(0, places[0], -math.inf)[places] = 0
    return scores


def largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`. A CPU finds blocks' maxima with vector instructions, and only the best blocks are searched."""
    width = scores.shape[1]
    if scores.device.type != "cpu" or width < 8 * count * _BLOCK:
        return scores.topk(min(count, width))
    whole = width - width % _BLOCK
    blocks = scores[:, :whole].unflatten(1, (-1, _BLOCK)).amax(2).topk(count).indices
    within = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    tokens = torch.cat([within, torch.arange(whole, width).expand(len(scores), -1)], dim=1)
    values, places = scores.gather(1, tokens).topk(count)
    return values, tokens.gather(1, places)


def _draw(logits: Tensor, decoding: Decoding, uniforms: Tensor) -> Tensor:
    """[rows] tokens, each where its row's cumulative probability passes its number in `uniforms` [rows, 1]."""
    tokens = None
    if decoding.top_k is not None and decoding.top_k < logits.shape[1]:
        tokens = logits.topk(decoding.top_k, sorted=False).indices.sort().values
        logits = logits.gather(1, tokens)
    weights = (logits - logits.amax(dim=1, keepdim=True)).to(uniforms.dtype).div_(decoding.temperature).exp_()
    if decoding.top_p is None:
        cumulative = weights.cumsum_(dim=1)
        kept = cumulative[:, -1:]
    else:
        total = weights.sum(dim=1, keepdim=True)
        # Tokens under this weight add up to less than what top-p leaves out, so only the others are sorted.
        least = total * (1 - decoding.top_p) / weights.shape[1]
        order = logits.topk(max(1, int((weights >= least).count_nonzero(dim=1).max()))).indices
        tokens = order if tokens is None else tokens.gather(1, order)
        cumulative = weights.gather(1, order).cumsum_(dim=1)
        kept = cumulative.gather(
            1, torch.searchsorted(cumulative, decoding.top_p * total).clamp(max=order.shape[1] - 1)
        )
    places = torch.searchsorted(cumulative, uniforms * kept, right=True).clamp(max=cumulative.shape[1] - 1)
    return (places if tokens is None else tokens.gather(1, places))[:, 0]


def choose_tokens(logits: Tensor, decoding: Decoding, randoms: Sequence[Any]) -> list[int]:
    """One for each row of logits. Each row draws from its own generator."""
    peaks, tokens = (column[:, 0] for column in largest(logits, 1))
    if decoding.temperature:
        dtype = np.float32 if logits.device.type == "mps" else np.float64  # MPS has no float64
        tokens = _draw(
            logits, decoding, to_device(np.array([[each.random()] for each in randoms], dtype), logits.device)
        )
    chosen = torch.where(peaks.isfinite(), tokens, -1).tolist()
    if -1 in chosen:
        raise NanOutputError
    return chosen
