"""The options of `inspect`, `report`, `doctor` and `sample`."""

from dataclasses import field
from typing import Annotated, Literal

from lmcli.data.in_memory import text_of
from lmcli.errors import InputError
from lmcli.options import inference, shared
from lmcli.options.fields import Data, Flag, Options, Place, Places, Strings, as_tuple
from lmcli.options.shared import argument, output, places

_PATH = "Labelled data, a corpus, token shards, a tokenizer, a model or its Hugging Face name, or a folder of runs."


class InspectOptions(shared.RecordReading, shared.CorpusReading):
    """Show what is in a data set, tokenizer, model or run.

    For data: splits, labels, duplicates and overlap, and with --model the lengths against its limit.
    """

    examples_of_use = (
        "data/reviews --model google-bert/bert-base-cased",
        'runs/tokenizer-001 --text "An unheard-of word"',
        "runs/ner-001",
    )
    path: Annotated[Data, argument("PATH", _PATH)] = field(kw_only=False)
    model: shared.Model = None
    tokenizer: shared.Tokenizer = None
    task: Annotated[
        Literal["classify", "ner", "tag", "qa", "choice", "mlm", "clm", "nsp"] | None,
        Flag("Task", None, "Read the data as this task does. Default: by what it holds."),
    ] = None
    text: shared.Texts = None
    max_length: shared.MaxLength = None

    def check(self) -> None:
        if self.model is not None and self.tokenizer is not None:
            raise InputError("a model has its own tokenizer. Give --model or --tokenizer, not both.")

    def allow_only(self, allowed: tuple[str, ...], what: str, path: Place) -> None:
        if extra := [option for option in self.given() if option.name not in allowed]:
            raise InputError(f"is {what}, to which {extra[0].spelled} does not apply.", path)


class ReportOptions(shared.HardwareOptions):
    """Write one HTML page: curves, scores and mistakes.

    With --text, it shows the inside of one model instead: every head's attention, and how a word's vector moves.
    """

    examples_of_use = (
        "runs/mlm-001 runs/ner-001 -o report.html",
        'google-bert/bert-base-cased --text "The bank gave a loan." --text "The bank of the river."',
    )
    runs: Annotated[
        Places, argument("RUN", "Runs, or folders of runs. Default: the newest run.", repeats=True, stdin=None)
    ] = field(default=(), kw_only=False)
    out: Annotated[Place, places("FILE", "Where to write the page.", short="-o")] = "report.html"
    overwrite: shared.Overwrite = False
    split: inference.Split = None
    mistakes: Annotated[
        int, output("N", "The worst mistakes to show of each run. With 0, no model is run.", least=0)
    ] = 20
    text: Annotated[
        Strings, Flag("Task", "TEXT", "A text to draw the model's inside for.", repeats=True, parse=text_of)
    ] = None
    word: Annotated[
        str | None, Flag("Task", "WORD", "The word to follow in two texts. Default: the one that changes most.")
    ] = None

    def check(self) -> None:
        self.runs = list(as_tuple(self.runs))
        if self.word is not None and len(as_tuple(self.text)) < 2:
            raise InputError("--word follows a word through two contexts, so give --text twice.")
        if self.text and len(self.runs) > 1:
            raise InputError("--text looks inside one model. Name one.")
        if self.text and (
            extra := [own for own in self.given() if own.name not in ("text", "word", "out", "overwrite")]
        ):
            raise InputError(f"{extra[0].spelled} does not apply to --text, which runs one model on the CPU.")
        if self.split and not self.mistakes:
            raise InputError("--split chooses the data to score, and with --mistakes 0 none is scored.")
        if str(self.out) == "-":
            raise InputError("a report is a file. Give -o its name, such as report.html.")


class DoctorOptions(shared.HardwareOptions):
    """Check the device, precision and attention back end."""

    examples_of_use = ("",)


class SampleOptions(Options):
    """Write a starter corpus and two small labelled sets."""

    examples_of_use = ("demo",)
    folder: Annotated[Place, argument("DIR", "Default: this folder.", stdin=None)] = field(default=".", kw_only=False)
    overwrite: shared.Overwrite = False
