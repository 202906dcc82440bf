import re
from itertools import product

import numpy as np
import pytest

from lmcli.tasks.viterbi import TagGrammar

SCHEMES = {
    "O B-x I-x B-y I-y": r"(O|Bx(Ix)*|By(Iy)*)*",
    "O B-x I-x E-x S-x": r"(O|Sx|Bx(Ix)*Ex)*",
    "O B-x I-x L-x U-x": r"(O|Ux|Bx(Ix)*Lx)*",
    "O I-x I-y": r"(O|Ix|Iy)*",
}


@pytest.mark.parametrize(("labels", "grammar"), SCHEMES.items())
@pytest.mark.parametrize("length", [1, 2, 4])
def test_decoding_finds_the_best_of_all_well_formed_sequences(labels, grammar, length):
    labels = labels.split()
    paths = [
        path
        for path in product(range(len(labels)), repeat=length)
        if re.fullmatch(grammar, "".join(labels[index].replace("-", "") for index in path))
    ]
    for seed in range(20):
        scores = np.random.default_rng(seed).normal(size=(length, len(labels)))
        best = max(paths, key=lambda path: scores[range(length), path].sum())
        assert tuple(TagGrammar(labels).decode(scores)) == best
