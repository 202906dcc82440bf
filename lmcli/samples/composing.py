"""Drawing frames and words so that dev and test each have some that train never sees."""

import random
from collections.abc import Callable

SPLIT_SIZES = {"train": 900, "dev": 150, "test": 150}
# Of every eight entries in a list, one is kept for dev and one for test.
_OWNERS = ("train", "train", "dev", "train", "train", "train", "test", "train")


def entries(text: str) -> list[str]:
    """A list written as lines, or with bars between its entries."""
    return [entry.strip() for entry in text.replace("\n", "|").split("|") if entry.strip()]


class Draw:
    def __init__(self, split: str):
        self._split = split
        self._random = random.Random(split)

    def chance(self, share: float) -> bool:
        return self._random.random() < share

    def shared(self, choices: list[str]) -> str:
        """Any entry, in any split."""
        # Of the generator's methods, only random() is promised to be the same in every Python.
        return choices[int(self._random.random() * len(choices))]

    def divided(self, choices: list[str]) -> str:
        """One of train's entries or, half the time in dev and test, one of the split's own."""
        owner = self._split if self.chance(0.5) else "train"
        return self.shared([entry for index, entry in enumerate(choices) if _OWNERS[index % 8] == owner])


def compose(example: Callable[[Draw], str]) -> dict[str, list[str]]:
    """The examples of each split, no two alike."""
    seen: set[str] = set()
    splits: dict[str, list[str]] = {}
    for split, size in SPLIT_SIZES.items():
        draw, splits[split] = Draw(split), []
        while len(splits[split]) < size:
            if (made := example(draw)) not in seen:
                seen.add(made)
                splits[split].append(made)
    return splits
