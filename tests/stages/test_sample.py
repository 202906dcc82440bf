import re
from collections import Counter, defaultdict

import pytest

from lmcli.data.records import ReadOptions
from lmcli.data.splits import evaluation_split
from lmcli.data.tags import spans_from_tags
from lmcli.errors import InputError
from lmcli.stages.sample import sample


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    sample(folder)
    return folder


def read(folder, name, split):
    shape = "tagged" if name == "conll" else "text"
    return evaluation_split(folder / "data" / name, shape, ReadOptions(), split=split).records


def test_the_result_lists_what_is_written_and_a_second_run_is_harmless(tmp_path):
    folder = tmp_path / "new" / "place"
    result = sample(folder)
    written = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert (result["kind"], result["path"], set(result["files"])) == ("sample", str(folder), written)
    assert len(written) == 8
    assert sample(folder) == result


def test_a_changed_file_stops_everything_unless_overwritten(tmp_path, made):
    mine = tmp_path / "data" / "reviews" / "test.csv"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match=r"test\.csv: .*--overwrite"):
        sample(tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine]
    sample(tmp_path, overwrite=True)
    assert mine.read_bytes() == (made / "data" / "reviews" / "test.csv").read_bytes()


def test_a_file_in_place_of_a_folder(tmp_path):
    (tmp_path / "data").write_text("mine")
    with pytest.raises(InputError, match="data: is a file"):
        sample(tmp_path, overwrite=True)
    assert not (tmp_path / "corpus.txt").exists()


def test_the_corpus_is_documents_of_prose(made):
    corpus = (made / "corpus.txt").read_text(encoding="utf-8")
    documents = corpus.split("\n\n")
    assert len(documents) > 30 and len(corpus.split()) > 20_000
    assert all(len(re.findall(r"[.?]\)?(\s|$)", document)) >= 4 for document in documents)
    assert not re.search(r"====|----|\*{4}|>>>|::=|\n\n\n", corpus)
    assert max(Counter(filter(None, corpus.split("\n"))).values()) == 1


def names(records):
    return [
        (kind, " ".join(record.tokens[start:end]))
        for record in records
        for kind, start, end in spans_from_tags(record.tags)
    ]


def trigrams(record):
    """Of the phrasing: names give way to their tags."""
    words = re.findall(r"\w+", record.text.lower())
    if record.tags:
        pairs = zip(record.tokens, record.tags, strict=True)
        words = [token.lower() if tag == "O" else tag for token, tag in pairs if tag[0] != "I"]
    return {tuple(words[start : start + 3]) for start in range(len(words) - 2)}


@pytest.mark.parametrize("split", ["dev", "test"])
@pytest.mark.parametrize("name", ["conll", "reviews"])
def test_held_out_splits_have_new_phrasings(made, name, split):
    train, other = read(made, name, "train"), read(made, name, split)
    assert len(train) >= 600 and len(other) >= 100
    assert not {record.text for record in train} & {record.text for record in other}
    known = set().union(*map(trigrams, train))
    assert sum(len(trigrams(record) - known) > len(trigrams(record)) / 3 for record in other) > len(other) / 4


@pytest.mark.parametrize("split", ["dev", "test"])
def test_held_out_splits_have_new_names_of_each_type(made, split):
    known = {word for _, name in names(read(made, "conll", "train")) for word in name.split()}
    new = Counter(kind for kind, name in names(read(made, "conll", split)) if set(name.split()) - known)
    assert set(new) == {"PER", "ORG", "LOC"}
    assert min(new.values()) > 15


def neighbours(record):
    words = ["", *record.tokens, ""]
    for kind, start, end in spans_from_tags(record.tags):
        yield kind, [("before", words[start].lower()), ("after", words[end + 1])]


def words(record):
    yield record.label, re.findall(r"\w+", record.text.lower())


@pytest.mark.parametrize(("name", "examples", "least"), [("conll", neighbours, 0.65), ("reviews", words, 0.85)])
def test_context_words_from_train_solve_much_of_test(made, name, examples, least):
    counts = defaultdict(Counter)
    for label, clues in (example for record in read(made, name, "train") for example in examples(record)):
        for clue in clues:
            counts[clue][label] += 1
    right = []
    for label, clues in (example for record in read(made, name, "test") for example in examples(record)):
        votes = Counter()
        for clue in clues:
            votes.update({other: count / (counts[clue].total() + 2) for other, count in counts[clue].items()})
        right.append(max(votes, key=votes.get, default=None) == label)
    assert sum(right) / len(right) > least
