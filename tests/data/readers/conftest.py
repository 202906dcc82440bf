import pytest

from lmcli.data.readers import read_records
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
