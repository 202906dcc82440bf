from collections import Counter

import pytest

import lmcli
from lmcli.data.records import Record
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.tasks.prompting.blanks import Blank
from lmcli.tasks.prompting.prompt import Prompt, check_words, label_words
from lmcli.tasks.prompting.shots import Shot, balanced_order, parse_shots, shots_for


def labelled(*labels):
    return [Record({}, "data", line, "text", label=label) for line, label in enumerate(labels, 1)]


def test_a_template_takes_escapes_and_any_field_but_leaves_values_alone():
    record = Record({"#1 Title": "T", "stars": 4}, "data", 1, r"a {label} \n", "b")
    prompt = Prompt(r"{{{#1 title}}}\t{text}\n{text_pair}\\n {label} ({stars})", for_choices=False)
    assert prompt.problem(record) is None
    assert prompt.around_blank(record) == ("{T}\ta {label} \\n\nb\\n ", " (4)")


@pytest.mark.parametrize(
    ("template", "text", "sides"),
    [
        (None, "She ran ", ("She ran ", "")),
        (None, "", ("", "")),
        (None, "The XXXXX ran .", ("The ", " ran .")),
        ("Story: {text}", "The [MASK] ran", ("Story: The ", " ran")),
        ("{text} Blank: {label}", "The XXXXX ran", ("The XXXXX ran Blank: ", "")),
    ],
)
def test_where_an_option_goes(template, text, sides):
    assert Prompt(template, for_choices=True).around_blank(Record({}, "data", 1, text)) == sides


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{text}", "needs {label}"),
        ("{text} {label} {label}", "once"),
        ("{label}", "no {text}"),
        ("{text {label}", "lone"),
    ],
)
def test_a_faulty_template_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        Prompt(template, for_choices=False)


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        ("{txet} {label}", Record({"id": 1}, "", 1, "a"), "nothing for {txet} in --prompt. It has '{text}', '{id}'"),
        ("{text} {label}", Record({}, "", 1, "a", "b"), "has two texts"),
        ("{text}", Record({}, "", 1, "a"), "has no blank"),
        (None, Record({}, "", 1, "XXXXX and XXXXX"), "has 2 blanks"),
    ],
)
def test_a_record_that_does_not_suit_the_template(template, record, cause):
    assert cause in Prompt(template, for_choices=True).problem(record)


@pytest.mark.parametrize(
    ("given", "labels", "words"),
    [
        (r"1=very good\, really, 0=a\=b", "01", {"1": "very good, really", "0": "a=b"}),
        ("bad,good", ("10", "9"), {"9": "bad", "10": "good"}),
        ("good,bad", ("Bad", "good"), {"good": "good", "bad": "bad"}),
        ("bad,good", (), {"bad": "bad", "good": "good"}),
        (None, ("yes", "no"), {"no": "no", "yes": "yes"}),
    ],
)
def test_label_words(given, labels, words):
    assert label_words(given, labelled(*labels)) == words


@pytest.mark.parametrize("given", ["good", "0=bad,good", "0=,1=good", "0=bad,0=poor", "x,y,z", "pos,bad"])
def test_faulty_label_words_are_refused(given):
    with pytest.raises(InputError, match="--label-words"):
        label_words(given, labelled("neg", "pos"))


@pytest.mark.parametrize("given", ["", "-1", "1.5", "1,,2", "²"])
def test_faulty_shot_counts_are_refused(given):
    with pytest.raises(InputError, match="--shots takes"):
        parse_shots(given)


def test_shots_are_seeded_balanced_and_never_the_question():
    shots = [Shot(f"q{number}", min(number % 10, 2), "") for number in range(100)]
    order = balanced_order(shots * 2, seed=0)
    assert sorted(order) == sorted(shots)
    assert order == balanced_order(shots * 2, seed=0) != balanced_order(shots * 2, seed=1)
    for shot in order[:8]:
        chosen = shots_for(shot.key, order, 6)
        assert shot not in chosen
        assert Counter(other.label for other in chosen) == {0: 2, 1: 2, 2: 2}
    assert shots_for(order[1].key, order[:3], 3) == [order[0], order[2]]


@pytest.fixture(scope="module", params=["bpe", "wordpiece"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "corpus.txt").write_text("It was great . It was unhappy , not happy .\n\nSo 42 was terrible\n" * 20)
    lmcli.tokenize_train(folder / "corpus.txt", vocab=400, kind=request.param, out=folder / "t", cache_dir=folder / "c")
    return Tokenizer.load(folder / "t")


@pytest.mark.parametrize("after", ["", " . So", "ish"])
@pytest.mark.parametrize(
    "before",
    ["It was ", "It was  ", "It was\n\n", "It was un", "", " ", "It was great . " * 9, "So" + "a" * 300],
    ids=["space", "spaces", "breaks", "mid-word", "nothing", "blank", "long", "long word"],
)
def test_an_option_gets_the_tokens_that_it_has_in_the_whole_text(tokenizer, before, after):
    options = ["happy", "not great", "4"]
    blank = Blank.of(tokenizer, before, options, after)
    wholes = tokenizer.encode_ids([before + option + after for option in options])
    assert [blank.context + ending for ending in blank.endings] == wholes
    if before == "It was " and after != "ish":
        assert [ending[:width] for ending, width in zip(blank.endings, blank.widths, strict=True)] == (
            tokenizer.encode_ids([f" {option}" for option in options])
        )


@pytest.mark.parametrize("room", range(2, 16))
@pytest.mark.parametrize("context", [[], [1], list(range(10))], ids=len)
def test_a_cut_keeps_the_end_of_the_context_and_the_options(context, room):
    cut = Blank(context, [[20, 21, 22, *range(30, 38)], [23, *range(30, 38)]], [3, 1]).cut(room)
    assert len(cut) <= room
    assert cut.context == context[len(context) - len(cut.context) :]
    assert [ending[:width] for ending, width in zip(cut.endings, cut.widths, strict=True)] == [
        [20, 21, 22][: room - 1],
        [23],
    ]


def test_label_words_that_the_model_cannot_tell_apart_are_refused(tokenizer):
    with pytest.raises(InputError, match="reads 'great' and 'great' alike"):
        check_words(tokenizer, ["great", "great"])
    if tokenizer.special.unk in tokenizer.encode_ids(["漢"])[0]:
        with pytest.raises(InputError, match="cannot spell '漢'"):
            check_words(tokenizer, ["great", "漢"])
