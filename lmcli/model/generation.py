"""Continue prompts token by token, with a key/value cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lmcli.data.packing import Packed
from lmcli.kernels.transfer import to_device
from lmcli.model.cache import KeyValueCache
from lmcli.model.network import NanOutputError, Network


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None


def _draw(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> Tensor:
    """[rows] tokens, each where its row's cumulative probability passes its number in `uniforms` [rows, 1]."""
    tokens = None
    if sampling.top_k is not None and sampling.top_k < logits.shape[1]:
        tokens = logits.topk(sampling.top_k, sorted=False).indices.sort().values
        logits = logits.gather(1, tokens)
    weights = (logits - logits.amax(dim=1, keepdim=True)).to(uniforms.dtype).div_(sampling.temperature).exp_()
    if sampling.top_p is None:
        cumulative = weights.cumsum_(dim=1)
        kept = cumulative[:, -1:]
    else:
        total = weights.sum(dim=1, keepdim=True)
        # Tokens under this weight add up to less than what top-p leaves out, so only the others are sorted.
        least = total * (1 - sampling.top_p) / weights.shape[1]
        order = logits.topk(max(1, int((weights >= least).count_nonzero(dim=1).max()))).indices
        tokens = order if tokens is None else tokens.gather(1, order)
        cumulative = weights.gather(1, order).cumsum_(dim=1)
        kept = cumulative.gather(
            1, torch.searchsorted(cumulative, sampling.top_p * total).clamp(max=order.shape[1] - 1)
        )
    places = torch.searchsorted(cumulative, uniforms * kept, right=True).clamp(max=cumulative.shape[1] - 1)
    return (places if tokens is None else tokens.gather(1, places))[:, 0]


def choose_tokens(logits: Tensor, sampling: Sampling, randoms: Sequence[np.random.Generator]) -> list[int]:
    """One for each row of logits, which stay on their device. Each row draws from its own generator."""
    peaks, tokens = logits.max(dim=1)
    if sampling.temperature:
        dtype = np.float32 if logits.device.type == "mps" else np.float64  # MPS has no float64
        tokens = _draw(
            logits, sampling, to_device(np.array([[each.random()] for each in randoms], dtype), logits.device)
        )
    chosen = torch.where(peaks.isfinite(), tokens, -1).tolist()
    if -1 in chosen:
        raise NanOutputError
    return chosen


def _last_rows(pieces: Sequence[list[int]]) -> Packed:
    ids = np.fromiter(chain.from_iterable(pieces), np.int64)
    offsets = np.cumsum([0, *map(len, pieces)])
    return Packed(ids, np.zeros_like(ids), offsets, offsets[1:] - 1, np.arange(len(offsets)))


@torch.inference_mode()
def generate(
    network: Network,
    prompts: Sequence[np.ndarray],
    randoms: Sequence[np.random.Generator],
    sampling: Sampling,
    context: int,
    stop_id: int | None,
    goes_on: Callable[[int, int], bool] = lambda slot, token: True,
) -> list[np.ndarray]:
    """The new tokens of each prompt, without the stop token. A prompt has 1 to `context` tokens.

    `goes_on` sees each token as it is drawn, with its prompt's index, and may make it a stop token too.
    """
    capacity = min(context, max(map(len, prompts)) + sampling.max_new_tokens)
    past = KeyValueCache(network.config, len(prompts), capacity, network.device, network.compute_dtype)
    texts = [prompt.tolist() for prompt in prompts]
    unseen = dict(enumerate(map(list, texts)))  # for each unfinished slot, the tokens that its cache lacks
    for _ in range(sampling.max_new_tokens):
        if not unseen:
            break
        slots = list(unseen)
        logits = network.lm_logits(network(_last_rows(list(unseen.values())), past, np.array(slots)))
        for slot, token in zip(slots, choose_tokens(logits, sampling, [randoms[slot] for slot in slots]), strict=True):
            if not goes_on(slot, token) or token == stop_id:
                del unseen[slot]
                continue
            texts[slot].append(token)
            unseen[slot] = [token]
            if past.lengths[slot] == capacity:
                # Cached keys hold their positions, so a full context is read again from its later half.
                past.lengths[slot] = 0
                unseen[slot] = texts[slot][-max(1, capacity // 2) :]
    return [np.array(text[len(prompt) :], np.int64) for text, prompt in zip(texts, prompts, strict=True)]
