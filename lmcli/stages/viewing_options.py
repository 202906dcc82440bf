"""The options of `inspect` and `report`. A field is a keyword in Python and a flag in the shell."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from lmcli.data.records import ReadOptions
from lmcli.errors import InputError
from lmcli.stages.options import HardwareOptions, as_tuple, check_choice, flag_name

InspectTask = Literal["classify", "ner", "tag", "qa", "choice", "mlm", "clm", "nsp"]


@dataclass(frozen=True, kw_only=True)
class InspectOptions:
    model: str | Path | None = None
    tokenizer: str | Path | None = None
    task: InspectTask | None = None
    text: list[str] | None = None
    max_length: int | None = None
    input_format: str | None = None
    encoding: str | None = None
    documents: str | None = None
    text_column: list[str] | None = None
    pair_column: str | None = None
    label_column: str | None = None
    choice_column: list[str] | None = None
    sheet: str | None = None
    multi_label: str | None = None

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("--task", self.task, InspectTask)
        if self.model is not None and self.tokenizer is not None:
            raise InputError("a model has its own tokenizer. Give --model or --tokenizer, not both.")
        if self.max_length is not None and self.max_length < 1:
            raise InputError(f"--max-length must be at least 1, not {self.max_length}.")

    @property
    def reading(self) -> ReadOptions:
        columns = (as_tuple(self.text_column), self.pair_column, self.label_column)
        return ReadOptions(
            self.input_format, self.encoding, *columns, self.sheet, as_tuple(self.choice_column), self.multi_label
        )

    def given(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) not in (None, [], ())]

    def allow_only(self, allowed: tuple[str, ...], what: str, path: str | Path) -> None:
        if extra := [name for name in self.given() if name not in allowed]:
            raise InputError(f"is {what}, to which {flag_name(extra[0])} does not apply.", path)


@dataclass(frozen=True, kw_only=True)
class ReportOptions(HardwareOptions):
    out: str | Path = "report.html"
    overwrite: bool = False
    split: Literal["train", "dev", "test"] | None = None
    mistakes: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mistakes < 0:
            raise InputError(f"--mistakes must be at least 0, not {self.mistakes}.")
        if self.split and not self.mistakes:
            raise InputError("--split chooses the data to score, and with --mistakes 0 none is scored.")
        if str(self.out) == "-":
            raise InputError("a report is a file. Give -o its name, such as report.html.")
