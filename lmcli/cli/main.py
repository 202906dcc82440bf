"""The `lmcli` command. Nothing heavy is imported until a stage runs."""

import gc
import os
import sys
from collections.abc import Callable
from dataclasses import field
from typing import Annotated, Any, Literal

import lmcli
from lmcli import events
from lmcli.cli.app import app, command, group
from lmcli.errors import InputError, LmcliError
from lmcli.options import corpus, exporting, inference, scale, serving, shared, tokenizing, training, viewing
from lmcli.options.fields import Options, Strings
from lmcli.runtime.invocation import command_words


class Viewed(Options):
    json: shared.Json = False


class PredictOutput(Viewed):
    out: Annotated[str | None, shared.places("FILE", "Where to write. Default: stdout.", short="-o")] = None
    overwrite: shared.Overwrite = False
    output_format: Annotated[
        Literal["jsonl", "csv", "conll", "safetensors"] | None,
        shared.output(None, "csv suits spreadsheets; conll, conlleval; safetensors, embeddings."),
    ] = None


class TokenizeFlags(shared.CorpusReading):
    """Print tokens and their ids, or write token shards.

    -o DIR writes shards, and -o FILE.jsonl the tokens.
    """

    examples_of_use = ('--text "Hello there"',)
    inputs: Annotated[Strings, shared.argument("INPUT", shared.INPUT, repeats=True)] = field(default=(), kw_only=False)
    tokenizer: shared.Tokenizer = None
    text: shared.Texts = None
    out: Annotated[str | None, shared.places("PATH", "Where to write. Default: stdout.", short="-o")] = None
    overwrite: shared.Overwrite = False
    cache_dir: shared.CacheDir = None
    cluster: corpus.Cluster = None
    output_format: Annotated[
        Literal["jsonl", "safetensors"] | None, shared.output(None, "safetensors is a folder of token shards.")
    ] = None


def _calling(function: str, tables: str | None = None) -> Callable[..., Any]:
    """`tables` names the function that shows the result on a terminal. It imports Rich, which a pipe does without."""

    def call(json: bool = True, **given: Any) -> Any:
        from pkgutil import resolve_name

        from lmcli.cli.results import wants_views

        result = getattr(lmcli, function)(**given)
        yield from resolve_name(f"lmcli.cli.views.{tables}")(result) if wants_views(json) else [result]
        if not result.get("ok", True):
            raise LmcliError("a self-check failed. Try --attention torch or --precision fp32.")

    return call


def _sample(folder: str, overwrite: bool) -> Any:
    result = lmcli.sample(folder, overwrite=overwrite)
    steps = ["tokenize-train corpus.txt", "pretrain mlm", "finetune ner data/conll", "eval"]
    events.note(
        f"Next, in {'this folder' if folder == '.' else folder}:" + "".join(f"\n  lmcli {step}" for step in steps)
    )
    return [result]


def _tokenize(text: list[str] | None, output_format: str | None, inputs: Any = (), **given: Any) -> Any:
    from lmcli.cli.results import file_for_records, sent_to

    sources, out = inputs or ["-"], given["out"]
    if output_format == "safetensors" or (output_format is None and out and not out.endswith(".jsonl")):
        if text:
            raise InputError("shards are made from a corpus, not from --text.")
        return [lmcli.tokenize_corpus(sources, **given)]
    if given["cluster"] is not None:
        raise InputError("--cluster makes token shards. Give -o a folder.")
    if text and inputs:
        raise InputError("give either an input file or --text, not both.")
    names = ("tokenizer", "input_format", "encoding", "text_column", "sheet", "separator")
    reading = {name: given[name] for name in names}
    records = (record for source in sources for record in lmcli.tokenize(source, text=text, **reading))
    return sent_to(file_for_records(out, given["overwrite"], [] if text else sources, "jsonl", reading), records)


def _predict(**given: Any) -> Any:
    from lmcli.cli.predictions import predictions

    return predictions(**given)


def _sifting(function: str) -> Callable[..., Any]:
    """Records go to stdout; with -o, the result line does."""

    def call(**given: Any) -> Any:
        has_result = given["out"] not in (None, "-") or given.get("split_into") or given.get("dry_run")
        result = getattr(lmcli, function)(**given | ({} if has_result else {"out": sys.stdout.buffer}))
        return [result] if has_result else []

    return call


command("sample", _sample, viewing.SampleOptions)
command("tokenize-train", _calling("tokenize_train"), tokenizing.TokenizeTrainOptions)
command("tokenize", _tokenize, TokenizeFlags)
command("pretrain", _calling("pretrain"), training.PretrainOptions)
command("finetune", _calling("finetune"), training.FinetuneOptions)
command("distill", _calling("distill"), training.DistillOptions)
command("eval", _calling("evaluate", "tables:score_tables"), inference.EvalOptions, Viewed)
command("predict", _predict, inference.PredictOptions, PredictOutput)
command("serve", _calling("serve"), serving.ServeOptions)
command("inspect", _calling("inspect", "inspection:inspection_tables"), viewing.InspectOptions, Viewed)
command("report", _calling("report"), viewing.ReportOptions)
command("doctor", _calling("doctor", "tables:fact_tables"), viewing.DoctorOptions, Viewed)
group("corpus", "Prepare text for pretraining: JSONL in, JSONL out.")
command("corpus clean", _sifting("corpus_clean"), corpus.CleanOptions)
command("corpus filter", _sifting("corpus_filter"), corpus.FilterOptions)
command("corpus dedup", _sifting("corpus_dedup"), corpus.DedupOptions)
command("corpus lang", _sifting("corpus_lang"), corpus.LangOptions)
command("corpus mix", _sifting("corpus_mix"), corpus.MixOptions)
group("export", "Write a model for another runtime.")
command("export onnx", _calling("export_onnx"), exporting.ExportOnnxOptions)
group("scale", "Scaling laws: how large a model, for how long.")
command("scale plan", _calling("scale_plan", "scale:plan_views"), scale.PlanOptions, Viewed)
command("scale sweep", _calling("scale_sweep"), scale.SweepOptions)
command("scale fit", _calling("scale_fit", "scale:fit_views"), scale.FitOptions, Viewed)


def main() -> None:
    # The collector would walk torch's objects again and again as it is imported, and once more at exit.
    gc.set_threshold(200_000, 20, 100)
    command_words.set(sys.argv[1:])
    try:
        app(prog_name="lmcli")
    finally:
        try:
            sys.stderr.flush()
        except OSError:  # the terminal is gone, and Python would fail again at exit, with a status of its own
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        if "triton" not in sys.modules:  # its bindings report whatever was not collected as leaks, on stderr
            gc.freeze()
