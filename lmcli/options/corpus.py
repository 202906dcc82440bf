"""The options of `lmcli corpus`."""

from dataclasses import field
from functools import partial
from typing import IO, Annotated, Literal

from lmcli.errors import InputError
from lmcli.options import shared
from lmcli.options.fields import Data, Flag, Place, Strings, as_list, as_tuple, flag_name, parse_name
from lmcli.options.shared import argument, hardware, output, places, reading

flag, several = partial(Flag, "Corpus"), partial(Flag, "Corpus", repeats=True, parse=parse_name)
CLEANING_STEPS = ("html", "markdown", "mojibake", "unicode", "spaces")
_INPUT = "JSONL, text or HTML files, tables, folders of them, or hf:NAME[:CONFIG]. Default: stdin."
MinScore = Annotated[float | None, flag("SCORE", "Keep no document whose score is below this.", least=0, most=1)]
Cluster = Annotated[
    str | None, hardware("ADDRESS", "Run on this Dask scheduler's workers, or on those of a scheduler file, NAME.json.")
]


class CorpusStepOptions(shared.CorpusReading):
    inputs: Annotated[Data, argument("INPUT", _INPUT, repeats=True)] = field(default=(), kw_only=False)
    out: Annotated[Place | IO[bytes] | None, places("FILE", "Where to write. Default: stdout.", short="-o")] = None
    rejects: Annotated[Place | None, flag("FILE", "Write the records that are dropped, each with the reason.")] = None
    overwrite: shared.Overwrite = False
    procs: Annotated[int | None, hardware("N", "Worker processes. Default: one for each core.", least=1)] = None
    on_error: Annotated[
        Literal["stop", "reject"], reading(None, "At a malformed record: stop, or reject it and go on.")
    ] = "stop"
    cluster: Cluster = None
    cache_dir: shared.CacheDir = None

    def only_with(self, needed: str, *names: str) -> None:
        for name in names:
            if not getattr(self, needed) and name in self.changed():
                raise InputError(f"{flag_name(name)} applies only with {flag_name(needed)}.")


class CleanOptions(CorpusStepOptions):
    """Strip HTML and Markdown, and repair the text.

    The steps, in order, are html, markdown, mojibake, unicode and spaces.
    """

    examples_of_use = ("pages/ notes.txt -o clean.jsonl",)
    skip: Annotated[Strings, several("NAMES", "Steps to leave out.")] = None
    normal_form: Annotated[
        Literal["nfc", "nfkc"], flag(None, "nfkc also makes plain the likes of ², ½ and full-width letters.")
    ] = "nfc"

    def check(self) -> None:
        if unknown := [name for name in as_list(self.skip) if name not in CLEANING_STEPS]:
            raise InputError(f"--skip names no step '{unknown[0]}'. Choose from {', '.join(CLEANING_STEPS)}.")
        if self.normal_form != "nfc" and "unicode" in as_list(self.skip):
            raise InputError("--normal-form belongs to the unicode step, which is skipped: choose one.")


class FilterOptions(CorpusStepOptions):
    """Keep what passes the quality rules, or a classifier.

    The rules are those of Gopher and C4. `--rules gopher,c4 --dry-run` lists all of them with their limits.
    """

    examples_of_use = (
        "clean.jsonl --limit min-words=20 --skip curly-braces --rejects rejects.jsonl -o good.jsonl",
        "clean.jsonl --model runs/classify-001 --keep good -o good.jsonl",
    )
    rules: Annotated[
        Strings,
        several(
            "NAMES", "Rules, or gopher, c4, c4-pages, c4-lines, none. Default: gopher,c4-pages; with --model, none."
        ),
    ] = None
    skip: Annotated[Strings, several("NAMES", "Rules to leave out.")] = None
    limit: Annotated[Strings, several("RULE=VALUE", "Give a rule another limit, such as min-words=20.")] = None
    bad_words: Annotated[Place | None, flag("FILE", "Reject a document with a word or phrase from these lines.")] = None
    model: shared.Model = None
    keep: Annotated[Strings, several("LABELS", "The labels of --model to keep.")] = None
    min_score: MinScore = None
    max_length: shared.MaxLength = None
    long_text: shared.LongText = None
    device: shared.Device = "auto"
    precision: shared.InferencePrecision = "auto"
    dry_run: shared.DryRun = False

    def check(self) -> None:
        self.only_with("model", "keep", "min_score", "max_length", "long_text", "device", "precision")
        if self.model is not None and self.cluster is not None:
            raise InputError("--model runs on one machine. Apply the rules with --cluster, and the model afterwards.")


class LangOptions(CorpusStepOptions):
    """Label, keep or split by language.

    Each record gains `language`, an ISO 639 code or `und`, and `language_score`.
    """

    examples_of_use = ("clean.jsonl --keep en,de -o two.jsonl", "clean.jsonl --split-into languages")
    keep: Annotated[Strings, several("CODES", "The languages to keep.")] = None
    min_score: MinScore = None
    split_into: Annotated[Place | None, flag("DIR", "Write a file for each language there.")] = None
    output_key: Annotated[str, output("KEY", "The field that takes the language.")] = "language"

    def check(self) -> None:
        if self.split_into is not None and self.out is not None:
            raise InputError("--split-into and -o each say where the records go: choose one.")
        if self.output_key in ("", "text"):
            raise InputError(f"--output-key needs a field of its own, not '{self.output_key}'.")


class DedupOptions(CorpusStepOptions):
    """Drop copies, near-copies and quotes of test data.

    Of documents that are alike, the first stays.
    """

    examples_of_use = ("good.jsonl --against test.jsonl -o distinct.jsonl",)
    similarity: Annotated[
        float,
        flag("SHARE", "From this Jaccard similarity, over runs of five words, documents are alike.", least=0.3, most=1),
    ] = 0.75
    exact: Annotated[bool, flag(None, "Drop only documents whose text is the same.")] = False
    against: Annotated[
        Data | None, flag("FILE", "Also drop documents that quote this evaluation data.", stdin="data", repeats=True)
    ] = None
    against_words: Annotated[int, flag("N", "So many words in a row are a quote.", least=1, most=200)] = 13

    def check(self) -> None:
        self.against = [part for part in as_tuple(self.against) if not isinstance(part, str) or part]
        self.only_with("against", "against_words")
        if self.exact and "similarity" in self.changed():
            raise InputError("--exact looks for no near-duplicates, so --similarity does not apply.")


class MixOptions(CorpusStepOptions):
    """Weight sources by passes, and shuffle them.

    With 2.5 passes, every document comes twice, and a half of them once more.
    """

    examples_of_use = ("books.jsonl:2.5 crawl.jsonl:0.5 -o mix.jsonl",)
    inputs: Annotated[Data, argument("INPUT[:PASSES]", _INPUT, repeats=True)] = field(default=(), kw_only=False)
    seed: shared.Seed = 0
    cluster: Annotated[str | None, hardware("ADDRESS", "Refused: mix runs on one machine.")] = None

    def check(self) -> None:
        if self.cluster is not None:
            raise InputError("mix shuffles with one stream of random numbers, on one machine. Leave out --cluster.")
