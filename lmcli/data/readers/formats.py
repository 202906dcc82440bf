"""Which reader a file needs: as asked, else by its name and its first lines."""

import re
from pathlib import Path

from lmcli import events
from lmcli.data.readers.cloze import looks_like_cloze
from lmcli.data.readers.conll import looks_like_conll
from lmcli.data.readers.fasttext import looks_like_fasttext
from lmcli.data.readers.source import Source
from lmcli.data.readers.table import has_header
from lmcli.data.records import ReadOptions, Shape
from lmcli.data.textfile import logical_suffix
from lmcli.errors import InputError

FORMATS = ("text", "csv", "tsv", "jsonl", "json", "conll", "fasttext", "cbt")
_ALIASES = {"txt": "text", "plain": "text", "lines": "text", "ndjson": "jsonl", "tab": "tsv", "conllu": "conll"}
_CONLL_SUFFIXES = (".conll", ".conllu", ".conllup", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
_NOT_READ = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet, which lmcli does not read. Save it as CSV."),
    **dict.fromkeys((".parquet", ".arrow"), "in a format that lmcli does not read. Export it as JSONL."),
    ".xml": "XML, which lmcli does not read. Convert it to CSV or JSONL.",
}


def asked_format(options: ReadOptions) -> str | None:
    if options.input_format is None or (name := options.input_format.lower()) == "auto":
        return None
    if (name := _ALIASES.get(name, name)) not in FORMATS:
        raise InputError(f"'{options.input_format}' is no input format. Choose from {', '.join(FORMATS)}.")
    return name


def refuse_unread(path: str | Path, options: ReadOptions) -> None:
    """Name the kinds of input that people may well try, before they fail as something else."""
    if str(path).startswith("hf:"):
        raise InputError("lmcli does not read data sets from the hub. Export it as CSV or JSONL.", path)
    if options.input_format is None and (kind := _NOT_READ.get(logical_suffix(path))) and Path(path).exists():
        raise InputError(f"is {kind}", path)


def choose_format(path: str | Path, source: Source, shape: Shape | None, options: ReadOptions) -> str:
    """One of FORMATS; "csv" stands for any separator. `shape` is None where labels are not needed."""
    asked, suffix, first = asked_format(options), logical_suffix(path), source.first_line()
    if asked not in (None, "json", "jsonl"):
        return "conll" if asked == "tsv" and shape in ("tagged", "words") else str(asked)
    is_json = bool(asked) or suffix in (".json", ".jsonl", ".ndjson")
    if re.match(r"\[\s*(\{|\]?$)" if not is_json else r"\[|\{$", first) or _opens_object(first, source):
        return "json"
    if is_json or re.match(r'\{\s*("[^"]*"\s*:|\}$)', first):
        return "jsonl"
    if looks_like_fasttext(first):
        return "fasttext"
    if shape in ("tagged", "words") or suffix in _CONLL_SUFFIXES:
        return "conll"
    is_table = suffix in (".csv", ".tsv", ".tab")
    if source.is_live:
        if not is_table and has_header([first], options):
            events.warn(f"{source.name} is read as plain lines. If it is a table, pass --input-format csv.")
        return "csv" if is_table else "text"
    lines = source.head()
    if looks_like_cloze(lines):
        return "cbt"
    # Classes may be called O, B and so on, but then no blank lines divide the rows.
    if looks_like_conll(lines) and not (shape is not None and all(map(str.strip, lines))):
        return "conll"
    return "csv" if is_table or shape or options.text_columns or has_header(lines, options) else "text"


def _opens_object(first: str, source: Source) -> bool:
    """Whether the first line starts an object that goes on in the next, as indented JSON does."""
    if first == "{" and not source.is_live:
        return re.match(r'\s*\{\s*"', "".join(source.head())) is not None
    return re.fullmatch(r'\{\s*".*\[', first) is not None
