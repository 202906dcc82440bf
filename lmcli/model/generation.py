"""Continue prompts token by token, with a key/value cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lmcli.data.packing import TokenSequence, pack
from lmcli.model.inputs import KeyValueCache
from lmcli.model.network import Network


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None


def choose_token(logits: np.ndarray, sampling: Sampling, random: np.random.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    tokens = np.arange(len(logits))
    if sampling.top_k is not None and sampling.top_k < len(logits):
        tokens = np.sort(np.argpartition(-logits, sampling.top_k)[: sampling.top_k])
    if sampling.top_p is not None:
        tokens = tokens[np.argsort(-logits[tokens])]
    cumulative = np.cumsum(np.exp((logits[tokens].astype(np.float64) - logits.max()) / sampling.temperature))
    if sampling.top_p is not None:
        cumulative = cumulative[: np.searchsorted(cumulative, sampling.top_p * cumulative[-1]) + 1]
    return int(tokens[np.searchsorted(cumulative, random.random() * cumulative[-1], side="right")])


@torch.inference_mode()
def generate(
    network: Network,
    prompts: Sequence[np.ndarray],
    randoms: Sequence[np.random.Generator],
    sampling: Sampling,
    context: int,
    stop_id: int | None,
) -> list[np.ndarray]:
    """The new tokens of each prompt, without the stop token. A prompt has 1 to `context` tokens."""
    capacity = min(context, max(map(len, prompts)) + sampling.max_new_tokens)
    past = KeyValueCache(network.config, len(prompts), capacity, network.device, network.compute_dtype)
    texts = [prompt.tolist() for prompt in prompts]
    unseen = dict(enumerate(prompts))  # for each unfinished slot, the tokens that its cache lacks
    for _ in range(sampling.max_new_tokens):
        if not unseen:
            break
        slots = list(unseen)
        packed = pack([TokenSequence(ids, np.array([len(ids) - 1])) for ids in unseen.values()])
        logits = network.lm_logits(network(packed, past, np.array(slots))).cpu().numpy()
        for slot, row in zip(slots, logits, strict=True):
            token = choose_token(row, sampling, randoms[slot])
            if token == stop_id:
                del unseen[slot]
                continue
            texts[slot].append(token)
            unseen[slot] = np.array([token])
            if past.lengths[slot] == capacity:
                # Cached keys hold their positions, so a full context is read again from its later half.
                past.lengths[slot] = 0
                unseen[slot] = np.array(texts[slot][-max(1, capacity // 2) :])
    return [np.array(text[len(prompt) :], np.int64) for text, prompt in zip(texts, prompts, strict=True)]
