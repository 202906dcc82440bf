"""Which records to hold out as dev data, where there is none."""

import random
import re
from array import array
from collections.abc import Hashable, Sequence

import numpy as np

from lmcli.data.records import Record

_MOST_FRACTIONAL_CLASSES = 20
_PASSAGE_START = 300
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*")


def sameness(record: Record) -> str:
    """Equal for records that belong on one side: duplicates, and the questions about one passage."""
    text = f"{record.text} \0 {record.text_pair}"
    if record.choices:
        text = f"{record.text} {sorted(record.choices)}"[:_PASSAGE_START]
    if record.messages:  # a conversation may be there again with more of its turns
        text = next((content for role, content in record.messages if role == "user"), text)
    return " ".join(text.casefold().split())


def _stratum(record: Record) -> Hashable:
    """The label, or the set of labels or of entity types."""
    if record.label:
        return record.label
    names = {tag[2:] for tag in record.tags or ()} if record.written_tags else set(record.labels or ())
    names |= {entity.type for entity in record.entities or ()}
    return tuple(sorted(names - {""}))


def _shuffled_groups(records: Sequence[Record], seed: int) -> tuple[np.ndarray, list[Hashable], np.ndarray]:
    """Like records are a group. Gives each record's group, the strata, and each group's index among those."""
    # Hashes take a twentieth of the texts' memory. The groups' order follows their first records, not the hashes.
    hashes = np.fromiter(map(hash, map(sameness, records)), np.int64, len(records))
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    order = array("q", np.argsort(firsts).tobytes())
    random.Random(seed).shuffle(order)
    numbers: dict[Hashable, int] = {}
    strata = np.fromiter((numbers.setdefault(_stratum(record), len(numbers)) for record in records), np.int64)
    return np.argsort(order)[groups], list(numbers), strata[firsts[order]]


def _turns(keys: np.ndarray) -> np.ndarray:
    """Each item's place when sorted by its key. Equal ones keep their order."""
    return np.argsort(np.argsort(keys, kind="stable"))


def fold_numbers(records: Sequence[Record], count: int, seed: int) -> list[int]:
    """Each record's fold. Like records stay together, and each stratum is dealt out in turn."""
    groups, names, strata = _shuffled_groups(records, seed)
    ranks = np.unique(np.array(list(map(str, names)), object), return_inverse=True)[1]
    return (_turns(ranks[strata]) % count)[groups].tolist()


def held_out_indices(records: Sequence[Record], wanted: int, seed: int) -> set[int]:
    """At most `wanted`, unless every group of like records is larger; none if all records are alike."""
    groups, names, strata = _shuffled_groups(records, seed)
    if len(strata) < 2:
        return set()
    sizes = np.bincount(strata)
    used = [names[stratum] for stratum in np.flatnonzero(sizes).tolist()]
    # Scores, and labels that hardly repeat, are no classes: those are drawn at random.
    are_scores = len(used) > _MOST_FRACTIONAL_CLASSES and any(_FRACTION.fullmatch(str(name)) for name in used)
    ranked, is_last = np.arange(len(strata)), np.zeros(len(strata), bool)
    if not are_scores and (2 * len(used) <= len(strata) or len(strata) < 20):
        # Each stratum's groups are spread evenly over 0..1, so that any first part is stratified.
        # A class's last group comes after all others, which leaves every class in train where there is a choice.
        seen = _turns(strata) - (sizes.cumsum() - sizes)[strata] + 1
        is_last = seen == sizes[strata]
        ranked = np.lexsort(((seen - 0.5) / sizes[strata], is_last))
    held, members = [], np.bincount(groups)
    for group in ranked[~is_last[ranked]]:
        if members[group] <= wanted:
            held.append(group)
            wanted -= members[group]
        if not wanted:
            break
    return set(np.flatnonzero(np.isin(groups, held or ranked[:1])).tolist())
