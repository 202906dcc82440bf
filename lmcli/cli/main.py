"""The `lmcli` command. Nothing heavy is imported until a stage runs."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

import lmcli
from lmcli import events
from lmcli.cli.flags import add_flags
from lmcli.errors import InputError, LmcliError
from lmcli.stages.options import (
    EvalOptions,
    FinetuneOptions,
    FinetuneTask,
    HardwareOptions,
    Objective,
    PredictOptions,
    PretrainOptions,
)

# Plain help: Rich's takes longer to import and lay out than all the rest.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_CORPUS = "Text or JSONL files, folders of them, token shards, or - for stdin."
_DATA = "A file, or a folder of train, dev and test files."
_INPUT = "Lines of text, JSONL, a table or CoNLL. Default: stdin."


def command(name: str, example: str, options: type | None = None) -> Callable[[Callable[..., Any]], None]:
    """Register a function that returns one result, or yields a stream of them."""

    def register(function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def run(*, quiet: bool, debug: bool, **given: Any) -> None:
            from lmcli.cli.session import run_command

            raise typer.Exit(run_command(function, given, quiet=quiet, debug=debug))

        add_flags(run, options)
        app.command(name, epilog=f"\b\nExample:\n  lmcli {name} {example}".rstrip())(run)

    return register


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lmcli {lmcli.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From a text file to a working BERT or GPT. To try it: `lmcli sample`, and follow what it says."""


@command("sample", "demo")
def _sample(folder: Annotated[str, typer.Argument(metavar="[DIR]")] = ".", *, overwrite: bool = False) -> Any:
    """Write a starter corpus and two small labelled sets."""
    result = lmcli.sample(folder, overwrite=overwrite)
    steps = ["tokenize-train corpus.txt", "pretrain mlm", "finetune ner data/conll", "eval"]
    events.note(
        f"Next, in {'this folder' if folder == '.' else folder}:" + "".join(f"\n  lmcli {step}" for step in steps)
    )
    return result


@command("tokenize-train", "corpus.txt --vocab 8192")
def _tokenize_train(
    corpus: Annotated[list[str], typer.Argument(help=_CORPUS)],
    *,
    vocab: int = 30000,
    kind: Literal["bpe", "wordpiece"] = "bpe",
    lowercase: bool = False,
    strip_accents: bool = False,
    out: str | None = None,
    overwrite: bool = False,
    cache_dir: str | None = None,
    seed: int = 0,
    input_format: str | None = None,
    encoding: str | None = None,
    text_column: list[str] | None = None,
    documents: str | None = None,
) -> Any:
    """Learn a tokenizer from a corpus."""
    return lmcli.tokenize_train(**locals() | {"text_column": text_column or ()})


@command("tokenize", '--text "Hello there"')
def _tokenize(
    inputs: Annotated[list[str] | None, typer.Argument(metavar="[INPUT]...", help=_INPUT)] = None,
    *,
    tokenizer: str | None = None,
    text: list[str] | None = None,
    output_format: Literal["jsonl", "safetensors"] | None = None,
    out: str | None = None,
    overwrite: bool = False,
    cache_dir: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    text_column: list[str] | None = None,
    documents: str | None = None,
) -> Any:
    """Print tokens, ids and offsets, or with -o DIR write token shards."""
    from lmcli.cli.results import Stream

    reading = {"tokenizer": tokenizer, "input_format": input_format, "encoding": encoding}
    reading_all: dict[str, Any] = reading | {"text_column": text_column or ()}
    sources = inputs or ["-"]
    if output_format == "safetensors" or (output_format is None and out and not out.endswith(".jsonl")):
        if text:
            raise InputError("shards are made from a corpus, not from --text.")
        places = {"out": out, "overwrite": overwrite, "cache_dir": cache_dir}
        return lmcli.tokenize_corpus(sources, documents=documents, **places, **reading_all)
    if text and inputs:
        raise InputError("give either an input file or --text, not both.")
    records = (record for source in sources for record in lmcli.tokenize(source, text=text or (), **reading_all))
    return Stream(records, out, overwrite)


@command("pretrain", "mlm corpus.txt --size mini --time 10m", PretrainOptions)
def _pretrain(
    objective: Annotated[Objective, typer.Argument(metavar="mlm|clm|nsp")],
    corpus: Annotated[list[str] | None, typer.Argument(help=f"{_CORPUS} Default: the tokenizer's.")] = None,
    **options: Any,
) -> Any:
    """Train a language model on a corpus, from nothing or from --model.

    mlm fills masks, as BERT does; nsp adds next-sentence prediction; clm writes left to right, as GPT does.
    """
    return lmcli.pretrain(objective, corpus or (), **options)


@command("finetune", "ner data/conll --model google-bert/bert-base-cased", FinetuneOptions)
def _finetune(
    task: Annotated[FinetuneTask, typer.Argument(metavar="classify|ner")],
    data: Annotated[str, typer.Argument(help=_DATA)],
    **options: Any,
) -> Any:
    """Teach a pretrained model a task from labelled data."""
    return lmcli.finetune(task, data, **options)


@command("eval", "data/conll --model runs/ner-001", EvalOptions)
def _eval(
    data: Annotated[str | None, typer.Argument(help=f"{_DATA} Default: the model's held-out data.")] = None,
    *,
    json: bool = False,
    **options: Any,
) -> Any:
    """Score a model."""
    from lmcli.cli.results import Tabled
    from lmcli.cli.tables import score_tables

    return Tabled(lmcli.evaluate(data, **options), None if json else score_tables)


@command("predict", '--model runs/ner-001 --text "Ada Byron lived in London."', PredictOptions)
def _predict(
    input: Annotated[str | None, typer.Argument(help=_INPUT)] = None,
    *,
    out: str | None = None,
    overwrite: bool = False,
    output_format: Literal["jsonl", "safetensors"] | None = None,
    **options: Any,
) -> Any:
    """Answer each record with one JSON line, as the records come."""
    from lmcli.cli.results import Stream, Vectors

    if input is None and not options["text"] and sys.stdin.isatty():
        print("Type one text a line; Ctrl-D ends.", file=sys.stderr)
    if output_format == "jsonl" or (output_format is None and not (out or "").endswith(".safetensors")):
        return Stream(lmcli.predict(input, **options), out, overwrite)
    if out is None or options["task"] not in (None, "embed"):
        raise InputError("safetensors output is for --task embed, and needs -o FILE.")
    return Vectors(lmcli.predict(input, **options | {"task": "embed"}), out, overwrite, options["output_key"])


@command("doctor", "", HardwareOptions)
def _doctor(*, json: bool = False, **options: Any) -> Any:
    """Show the device, precision and attention back end, and check them."""
    from lmcli.cli.results import Tabled
    from lmcli.cli.tables import fact_tables

    findings = lmcli.doctor(**options)
    failure = None if findings["ok"] else LmcliError("a self-check failed. Try --attention torch or --precision fp32.")
    return Tabled(findings, None if json else fact_tables, failure)


def main() -> None:
    app(prog_name="lmcli")
