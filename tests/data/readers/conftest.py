import json
from pathlib import Path

import pytest

from lmcli import events
from lmcli.data.readers import read_records, stream_records
from lmcli.data.records import ReadOptions


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def labelled(write):
    """The (text, label) of each record of a file with this content."""

    def labelled(content, name="data.csv", **options):
        records = read_records(write(name, content), "text", ReadOptions(**options))
        return [(record.text, record.label) for record in records]

    return labelled


@pytest.fixture
def tagged(write):
    """The (tokens, tags) of each record of a file with this content."""

    def tagged(content, name="data.conll", **options):
        records = read_records(write(name, content), "tagged", ReadOptions(**options))
        return [(record.tokens, record.tags) for record in records]

    return tagged


@pytest.fixture
def read(write):
    """The records of a file with this content: text, or objects to write as JSON Lines.

    Whatever can be trained on must give predict the same inputs, which is checked too.
    """

    def inputs(record):
        return record.text, record.text_pair, record.question, record.choices

    def read(shape, content, name="data", **options):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path, reading = write(name, content), ReadOptions(**options)
        records = read_records(path, shape, reading)
        if Path(name).suffix or not isinstance(content, str):  # or else predict may take the lines as they are
            with events.listening(lambda _: None):
                streamed = [record for record in stream_records(path, reading, shape=shape) if record.text]
            assert list(map(inputs, streamed)) == [inputs(record) for record in records if record.text]
        return records

    return read
