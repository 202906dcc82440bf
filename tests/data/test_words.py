import pytest
from hypothesis import given, strategies

from lmcli.data.words import word_offsets


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("see  St. Ives !", "see St. Ives !"),
        ("Ann's friend O'Neil met Jean-Luc.", "Ann 's friend O'Neil met Jean-Luc ."),
        ("(U.S.) 3.5% @bob #rain AT&T", "( U.S. ) 3.5 % @bob #rain AT&T"),
        ("at https://example.org/a?b=1, ok", "at https://example.org/a?b=1 , ok"),
        ("हिन्दी Ọ̀yọ́", "हिन्दी Ọ̀yọ́"),
        ("去北京x", "去 北 京 x"),
        ("ไปที่กรุง", "ไ ป ที่ ก รุ ง"),
        ("👍🏽Paris", "👍🏽 Paris"),
    ],
)
def test_words(text, words):
    assert [text[start:end] for start, end in word_offsets(text)] == words.split()


def test_no_word_runs_across_a_cut():
    assert word_offsets("Paris-based", cuts=[5]) == [(0, 5), (5, 6), (6, 11)]


@given(strategies.text())
def test_every_visible_character_is_in_exactly_one_word(text):
    assert "".join(text[start:end] for start, end in word_offsets(text)) == "".join(text.split())
