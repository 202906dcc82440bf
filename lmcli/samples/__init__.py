"""The starter data: a corpus and two small labelled sets, made with no download."""

from lmcli.samples.corpus import corpus_text
from lmcli.samples.entities import conll_files
from lmcli.samples.reviews import review_files

README = """\
# Starter data

These files show that lmcli works. They are too small and too regular to judge a model by.

| Path | Holds |
|---|---|
| `../corpus.txt` | Prose from the help topics of the Python that ran `lmcli sample` (Python Software Foundation licence). A paragraph a line, with a blank line between documents. |
| `conll/` | Sentences tagged with PER, ORG and LOC in IOB2: a word and its tag on each line. |
| `reviews/` | Short reviews labelled `positive` or `negative`, as CSV with the columns `text` and `label`. |

Both labelled sets are synthetic and model-labelled: a language model wrote sentence frames and word
lists, and lmcli fills the frames from a fixed seed. The people, organisations and events are made up.

No sentence occurs twice. In `dev` and `test`, about half the sentences use frames that `train` lacks,
and about half the names and reviewed things are new too, so a model must learn from context.
"""  # noqa: E501


def starter_files() -> dict[str, str]:
    """The text of each file, by its path in the sample folder."""
    files = {"corpus.txt": corpus_text(), "data/README.md": README}
    files |= {f"data/conll/{split}.conll": text for split, text in conll_files().items()}
    return files | {f"data/reviews/{split}.csv": text for split, text in review_files().items()}
