"""A running batch, which finished requests leave and waiting ones join.

Each request has a seat: one slot of the cache for each beam, and one for its source. The seats in use are always the
first ones, since attention reads evenly spaced slots in one call.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor

from lmcli.data.packing import Packed, pack_whole
from lmcli.model.cache import KeyValueCache
from lmcli.model.generation.beams import BeamSearch, candidate_count
from lmcli.model.generation.choosing import Row, choose_tokens, constrain, largest
from lmcli.model.generation.decoding import Decoding
from lmcli.model.network import NanOutputError, Network
from lmcli.model.transformer import Block

Ending = Literal["stop", "length"]
# By device: the most rows of a step, bytes of the cache, and prompt tokens that join at one step.
_LIMITS = {"cpu": (256, 2**30, 2048), "mps": (256, 2**30, 8192), "cuda": (1024, 2**33, 32768)}
_LEAST_GROWTH = 32


@dataclass(eq=False)
class Request:
    """One that was interrupted goes on from the tokens that it has."""

    prompt: np.ndarray  # at most the context; an encoder-decoder's is the source
    limit: int  # of new tokens
    random: np.random.Generator | None = None
    tokens: list[int] = field(default_factory=list)  # without the end token
    ending: Ending | None = None

    def is_stopped(self, tokens: list[int]) -> bool:
        """Whether these new tokens are enough, though the model would go on."""
        return False

    def update(self, tokens: list[int], ending: Ending | None) -> None:
        if self.ending is None:  # another thread may have called it off
            self.tokens = tokens
            self.ending = ending or self.ending


@dataclass(eq=False)
class _Seat:
    request: Request
    given: list[int]  # what the decoder reads before the new tokens
    search: BeamSearch | None
    dropped: int = 0  # tokens that no longer fit the context

    @property
    def texts(self) -> list[list[int]]:
        return [self.request.tokens] if self.search is None else self.search.beams


def _last_rows(pieces: Sequence[list[int]]) -> Packed:
    ids = np.fromiter(chain.from_iterable(pieces), np.int64)
    offsets = np.cumsum([0, *map(len, pieces)])
    return Packed(ids, np.zeros_like(ids), offsets, offsets[1:] - 1, np.arange(len(offsets)))


class _Batch:
    def __init__(self, network: Network, decoding: Decoding, context: int):
        self.network, self.decoding, config = network, decoding, network.config
        self.context = int(min(config.longest, 2**31)) if config.encoder_layers else context
        self.seats: list[_Seat] = []
        new_cache = partial(KeyValueCache, config, 0, 0, network.device, network.compute_dtype)
        self.past, self.encoded = new_cache(), new_cache() if config.encoder_layers else None
        self._fitting = 0  # seats, for texts as long as the present ones could become
        self._planned = 0  # seats that the cache gets when it next grows

    def _is_complete(self, request: Request, tokens: list[int]) -> bool:
        return tokens[-1] in self.decoding.end_ids or request.is_stopped(tokens)

    def _seats_for(self, requests: Iterable[Request]) -> int:
        most_rows, most_bytes, _ = _LIMITS[self.network.device.type]
        prompt, limit = np.max([(len(own.prompt), own.limit) for own in requests], axis=0).tolist()
        beams = self.decoding.beams
        tokens = beams * min(self.context, prompt + limit) if self.encoded is None else prompt + beams * (1 + limit)
        return max(1, min(most_rows // beams, most_bytes // (tokens * self.past.token_bytes)))

    def admit(self, waiting: deque[Request]) -> None:
        """Several at a time, as an encoder's products are slow on a few rows."""
        if not waiting or 8 * len(self.seats) > 7 * self._fitting:
            return
        room, joining = _LIMITS[self.network.device.type][2], list[Request]()
        fitting = self._seats_for([*(seat.request for seat in self.seats), waiting[0]])
        while waiting and room > 0:
            if len(self.seats) + len(joining) >= (tighter := min(fitting, self._seats_for([waiting[0]]))):
                break
            joining.append(waiting.popleft())
            fitting, room = tighter, room - len(joining[-1].prompt)
        if not joining:
            return
        self._fitting, first = fitting, len(self.seats)
        for request in joining:
            given = request.prompt.tolist() if self.encoded is None else [self.network.config.decoder_start]
            search = BeamSearch(self.decoding, request.limit, partial(self._is_complete, request))
            self.seats.append(_Seat(request, given, search if self.decoding.beams > 1 else None))
        self._planned = min(fitting, 1 << (len(self.seats) + len(waiting) - 1).bit_length())
        if self.encoded is not None:
            self._encode(self.encoded, [request.prompt for request in joining], first)

    def _encode(self, cache: KeyValueCache, sources: list[np.ndarray], first: int) -> None:
        packed, slots = pack_whole(sources), np.arange(first, len(self.seats))
        if len(self.seats) > len(cache.lengths) or packed.lengths.max() > cache.capacity:
            cache.resize(self._planned, int(max(packed.lengths.max(), cache.lengths.max(initial=0))))
        cache.lengths[slots] = packed.lengths
        states, places = self.network.encode(packed), cache.places(slots, packed.lengths)
        for tables, block in zip(cache.entries, self.network.transformer.blocks, strict=True):
            for table, new in zip(tables, cast(Block, block).encoded_keys_and_values(states), strict=True):
                table.index_copy_(0, places, new)

    def logits(self) -> tuple[Tensor, list[Row]]:
        """Of each text's next token. The pass reads whatever the text's slot lacks."""
        past, beams, rows, slots, pieces, longest = self.past, self.decoding.beams, [], [], [], 0
        held = past.lengths.tolist() + [0] * (len(self.seats) * beams - len(past.lengths))
        for number, seat in enumerate(self.seats):
            first, length = number * beams, len(seat.given) + len(seat.texts[0])
            if length - seat.dropped > self.context:
                # Cached keys hold their positions, so a full context is read again from its later half.
                seat.dropped = length - max(1, self.context // 2)
                past.lengths[first : first + beams] = held[first] = 0
            longest = max(longest, length - seat.dropped)
            for slot, text in enumerate(seat.texts, first):
                rows.append(Row(seat.given + text, len(text), seat.request.limit))
                slots.append(slot)
                pieces.append(rows[-1].ids[seat.dropped + held[first] :])
        if longest > past.capacity or len(self.seats) * beams > len(past.lengths):
            ever = max(len(seat.given) + seat.request.limit for seat in self.seats)
            past.resize(self._planned * beams, min(self.context, ever, longest + max(_LEAST_GROWTH, longest // 2)))
        packed = _last_rows(pieces)
        if self.encoded is not None:
            packed = replace(packed, readers=np.cumsum([0, *(len(seat.texts) for seat in self.seats)]))
        return self.network.lm_logits(self.network(packed, past, np.array(slots), self.encoded)), rows

    def step(self) -> None:
        logits, rows = self.logits()
        if self.decoding.beams > 1:
            self._search(constrain(logits.log_softmax(dim=1), rows, self.decoding))
            return
        randoms = [seat.request.random for seat in self.seats]
        tokens = choose_tokens(constrain(logits, rows, self.decoding), self.decoding, randoms)
        for seat, token in zip(self.seats, tokens, strict=True):
            self._hand_back(seat.request, [*seat.request.tokens, token])

    def _hand_back(self, request: Request, tokens: list[int]) -> None:
        is_full, is_complete = len(tokens) == request.limit, self._is_complete(request, tokens)
        is_own_end = is_complete and not (is_full and self.decoding.forced_last)
        kept = tokens[:-1] if tokens[-1] in self.decoding.end_ids else tokens
        request.update(kept, "stop" if is_own_end else "length" if is_full else None)

    def _search(self, log_probs: Tensor) -> None:
        best, tokens = (part.cpu().numpy() for part in largest(log_probs, candidate_count(self.decoding)))
        if np.isnan(best).any():
            raise NanOutputError
        starts, moves = list(accumulate((len(seat.texts) for seat in self.seats), initial=0)), []
        for number, seat in enumerate(self.seats):
            assert seat.search is not None
            own, first = slice(starts[number], starts[number + 1]), number * self.decoding.beams
            parents = seat.search.advance(best[own], tokens[own])
            moves += [(first + parent, first + beam) for beam, parent in enumerate(parents) if parent != beam]
            if not parents and seat.search.finished:
                self._hand_back(seat.request, seat.search.finished[0].tokens)
            elif not parents:  # every token was banned
                seat.request.update([], "stop")
        self.past.copy(*np.array(moves, np.int64).reshape(-1, 2).T)

    def release(self) -> None:
        """The last seats move into those that were freed."""
        live = np.array([seat.request.ending is None for seat in self.seats], bool)
        if (count := int(live.sum())) == len(live):
            return
        freed, moved = np.flatnonzero(~live[:count]), count + np.flatnonzero(live[count:])
        for target, source in zip(freed, moved, strict=True):
            self.seats[target] = self.seats[source]
        del self.seats[count:]
        for cache, size in ((self.past, self.decoding.beams), (self.encoded, 1)):
            if cache is not None:
                cache.copy(*((seats[:, None] * size + np.arange(size)).ravel() for seats in (moved, freed)))
                cache.lengths[count * size :] = 0


@torch.inference_mode()
def generate(
    network: Network,
    requests: Iterable[Request],
    decoding: Decoding,
    context: int,
    arrivals: Callable[[], Iterable[Request]] = tuple,
) -> None:
    """Run each request to its end. Between steps, `arrivals` gives any that have come since."""
    batch, waiting = _Batch(network, decoding, context), deque(own for own in requests if own.ending is None)
    while waiting or batch.seats:
        batch.admit(waiting)
        batch.step()
        batch.release()
        waiting.extend(arrivals())


@torch.inference_mode()
def first_logits(network: Network, prompts: Sequence[np.ndarray]) -> Tensor:
    """[prompts, vocabulary]"""
    if not network.config.encoder_layers:
        return network.lm_logits(network(_last_rows([prompt.tolist() for prompt in prompts])))
    packed = _last_rows([[network.config.decoder_start]] * len(prompts))
    return network.lm_logits(network(replace(packed, source=pack_whole(prompts), readers=packed.offsets)))
