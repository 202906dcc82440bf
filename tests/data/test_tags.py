import random

import pytest
from seqeval.metrics.sequence_labeling import get_entities

from lmcli.data.tags import Span, ill_formed, scheme_name, spans_from_tags, tags_from_spans

SCHEMES = {
    "IOB2": "B-PER I-PER I-PER B-PER O B-creative-work B-LOC",
    "IOB1": "I-PER I-PER I-PER B-PER O I-creative-work I-LOC",
    "BIOES": "B-PER I-PER E-PER S-PER O S-creative-work S-LOC",
    "BILOU": "B-PER I-PER L-PER U-PER O U-creative-work U-LOC",
    "BMES": "B-PER M-PER E-PER S-PER O S-creative-work S-LOC",
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_the_same_spans(scheme):
    tags = SCHEMES[scheme].split()
    spans = spans_from_tags(tags)
    assert spans == [Span("PER", 0, 3), Span("PER", 3, 4), Span("creative-work", 5, 6), Span("LOC", 6, 7)]
    assert tags_from_spans(spans, 7) == SCHEMES["IOB2"].split()
    assert scheme_name([tags]) == scheme


@pytest.mark.parametrize("letters", ["BI", "BIES"])
def test_any_sequence_reads_as_in_seqeval(letters):
    generator = random.Random(0)
    choices = ["O", "O", *(f"{letter}-{kind}" for letter in letters for kind in ("A", "b-c"))]
    for _ in range(3000):
        tags = generator.choices(choices, k=generator.randrange(9))
        spans = spans_from_tags(tags)
        assert [(kind, start, end - 1) for kind, start, end in spans] == get_entities(tags), tags
        assert spans_from_tags(tags_from_spans(spans, len(tags))) == spans


@pytest.mark.parametrize(
    ("scheme", "tags", "positions"),
    [
        ("IOB2", "B-X I-X O I-X B-X I-Y", [3, 5]),
        ("IOB1", "I-X I-X B-X O I-Y", []),
        ("BIOES", "S-X B-X I-X O B-X E-X E-X", [2, 6]),
    ],
)
def test_ill_formed(scheme, tags, positions):
    assert ill_formed(tags.split(), scheme) == positions
