"""Real prose that every machine has: the paragraphs of Python's own help topics."""

import re
from collections.abc import Iterator
from pydoc_data.topics import topics

_MIN_SENTENCES = 4
_RULE = re.compile(r"^\s*[-=*~^+|]{3,}", re.MULTILINE)
_NOT_PROSE = re.compile(r">>>|::=|\||^(New|Added|Changed|Deprecated) (in|since) version")


def _paragraphs(topic: str) -> Iterator[str]:
    for block in re.split(r"\n\s*\n", topic):
        text = re.sub(r"^(\*|\d+\.) ", "", " ".join(block.split()))
        words = text.split()
        is_wordy = len(words) >= 8 and 3 * sum(word.isalpha() for word in words) >= 2 * len(words)
        is_sentence = text[:1].isupper() and text.endswith((".", ".)", "?", ":"))
        if is_wordy and is_sentence and not _RULE.search(block) and not _NOT_PROSE.search(text):
            text = re.sub(r"(\*{1,2})(\w[\w -]*)\1", r"\2", text)  # emphasis
            # A colon at the end led to an example that is left out.
            yield re.sub(r":$", ".", text)


def corpus_text() -> str:
    """A document for each topic and a line for each paragraph, with none repeated."""
    seen: set[str] = set()
    documents = []
    # Long topics repeat the short ones inside them, so the short ones choose first.
    for topic in sorted(topics.values(), key=lambda topic: (len(topic), topic)):
        paragraphs = [text for text in dict.fromkeys(_paragraphs(topic)) if text not in seen]
        document = "\n".join(paragraphs)
        if len(re.findall(r"[.?]\s+[A-Z]", document)) + 1 >= _MIN_SENTENCES:
            seen.update(paragraphs)
            documents.append(document + "\n")
    return "\n".join(documents)
