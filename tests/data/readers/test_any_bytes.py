"""Whatever a file holds, the readers give records or an InputError that names it."""

import gzip
import json
import os
import random

import pytest

from lmcli.data.readers import read_records, stream_records
from lmcli.data.records import ReadOptions
from lmcli.data.splits import training_splits
from lmcli.errors import InputError

ROUNDS = int(os.environ.get("LMCLI_FUZZ_ROUNDS", "120"))
SOUND = [
    b'id,text,label\n1,"a, b",x\n2,c d e,y\n3,"f\ng",x\n',
    b'one two three\t1\n"four five six\t0\nseven\t1\n',
    b'{"text": "a b", "label": 1}\n{"text": "c", "text_pair": "d", "label": "0"}\n',
    b'[\n{"tokens": ["a", "b"], "tags": ["B-X", "O"]},\n{"text": "a b", "entities": [[0, 1, "X"]]}\n]',
    b"# id = 1\n1 a B-X\n2 b O\n\n-DOCSTART- O\n1 c I-X\n",
]
PIECES = [
    *(bytes([byte]) for byte in b'\n\n\r\t\t ,,;|""{}[]:#\\\0\xe9\xff1O'),
    *b"text label tokens tags entities data null B-X sep= 1e999 \\ud800".split(),
    *b"\xef\xbb\xbf \xff\xfe \xc2\xb2 \xc2\xa0".split(),
]
OPTIONS = [
    *[ReadOptions()] * 8,
    *(ReadOptions(input_format=name) for name in ("csv", "tsv", "json", "jsonl", "conll", "text")),
    ReadOptions(text_columns=("2",), label_column="1"),
    ReadOptions(text_columns=("text",), pair_column="3"),
    ReadOptions(encoding="utf-16"),
]


def damaged(generator):
    content = bytearray(generator.choice(SOUND))
    for _ in range(generator.randrange(1, 6)):
        start = generator.randrange(len(content) + 1)
        content[start : start + generator.choice([0, 1, 4, 30])] = generator.choice([b"", *PIECES])
    return bytes(content)


def pieces(generator):
    return b"".join(generator.choices(PIECES, k=generator.randrange(14)))


def noise(generator):
    cut = gzip.compress(generator.choice(SOUND), mtime=0)[: generator.randrange(60)]
    return generator.choice([b"", cut]) + generator.randbytes(generator.randrange(40))


def odd_json(generator):
    def value(depth):
        kind = generator.randrange(4 if depth < 3 else 2)
        if kind < 2:
            return generator.choice([None, True, 0, 1, -1.5, "", "a b", "O", "B-X"])
        return [value(depth + 1) for _ in range(generator.randrange(4))] if kind == 2 else record(depth + 1)

    def record(depth):
        keys = ["text", "text_pair", "label", "tokens", "tags", "entities", "start", "end", "data", ""]
        return {key: value(depth) for key in generator.sample(keys, generator.randrange(4))}

    return "\n".join(json.dumps(record(0)) for _ in range(generator.randrange(1, 4))).encode()


@pytest.mark.parametrize("make", [damaged, pieces, noise, odd_json])
def test_any_bytes(write, make):
    generator = random.Random(0)
    for _ in range(ROUNDS):
        path = write(generator.choice(["a.csv", "a.tsv", "a.json", "a.conll", "a.txt", "a"]), make(generator))
        options = generator.choice(OPTIONS)
        for read in (
            lambda *given: read_records(given[0], "text", given[1]),
            lambda *given: training_splits(given[0], "tagged", given[1])[0].records,
            lambda *given: stream_records(*given, keep_errors=True),
            lambda *given: stream_records(*given, pairs=True),
        ):
            try:
                records = list(read(path, options))
            except InputError as error:
                assert error.path == str(path)
                continue
            for record in records:
                assert record.line >= 1
                assert record.tags is None or len(record.tags) == len(record.tokens)
                json.dumps([record.fields, record.text], ensure_ascii=False, allow_nan=False).encode()
