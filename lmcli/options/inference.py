"""The options of `lmcli.load`, `predict` and `eval`."""

from dataclasses import field
from functools import partial
from typing import Annotated, Literal

from lmcli.data.in_memory import text_of
from lmcli.errors import InputError
from lmcli.options import shared
from lmcli.options.fields import Data, Flag, Options, Place, Places, Strings, as_tuple
from lmcli.options.shared import argument, output, reading, task_flag

prompt_flag, tolerated = partial(Flag, "Prompt", misfit="refuse"), partial(task_flag, misfit="warn")
typed = partial(task_flag, "TEXT", repeats=True, parse=text_of)
writing, released = partial(Flag, "Generation", misfit="refuse"), partial(Flag, "Generation", misfit="warn")
_TASK = "Default: what the model was trained for."

Split = Annotated[
    Literal["train", "dev", "test"] | None, tolerated(None, "Which split of a folder. Default: test, or else dev.")
]


def _stop_string(given: str, flag: str) -> str:
    if not isinstance(given, str) or not given:
        raise InputError(f"{flag} takes a text that is not empty.")
    return given.replace("\\n", "\n")


class GenerationOptions(Options):
    max_new_tokens: Annotated[
        int | None,
        released(
            "N", "The longest completion. Default: 50 for clm; for a chat or seq2seq, the model's own or 256.", least=1
        ),
    ] = None
    min_new_tokens: Annotated[int | None, writing("N", "Allow no end token before this many.", least=0)] = None
    temperature: Annotated[
        float | None, released("T", "How freely to sample; 0 is greedy. Default: 0.8 for clm, 0 for seq2seq.", least=0)
    ] = None
    top_k: Annotated[int | None, released("K", "Sample among the K likeliest tokens.", least=1)] = None
    top_p: Annotated[
        float | None, released("P", "Sample among the likeliest tokens that add up to P.", above=0, most=1)
    ] = None
    beams: Annotated[int | None, writing("N", "Search with N beams instead of sampling.", least=1, most=256)] = None
    length_penalty: Annotated[
        float | None, writing("X", "With beams: the higher, the longer the text. Default: 1.", least=-10, most=10)
    ] = None
    repetition_penalty: Annotated[
        float | None, writing("X", "Above 1, make tokens that have appeared less likely.", above=0)
    ] = None
    no_repeat_ngram: Annotated[int | None, writing("N", "Never repeat N tokens in a row; 0 allows it.", least=0)] = None
    stop: Annotated[
        Strings, writing("TEXT", "End before this text, in which \\n is a new line.", repeats=True, parse=_stop_string)
    ] = None
    chat: Annotated[bool, writing(None, "Put each text to a chat model as the user's message.")] = False
    system: Annotated[str | None, writing("TEXT", "The system message of that chat.")] = None

    def check(self) -> None:
        super().check()
        if (self.beams or 1) > 1 and (self.temperature or self.top_k or self.top_p):
            raise InputError("--beams searches, and --temperature, --top-k and --top-p sample: choose one.")
        if self.max_new_tokens is not None and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise InputError(f"--min-new-tokens {self.min_new_tokens} is over --max-new-tokens {self.max_new_tokens}.")


class InferenceOptions(GenerationOptions, shared.HeadOptions):
    precision: shared.InferencePrecision = "auto"  # type: ignore[assignment]
    task: Annotated[str | None, Flag("Task", None, _TASK, tasks_of="predict")] = None
    decode: Annotated[
        Literal["viterbi", "argmax"],
        tolerated(None, "ner: only well-formed tag sequences, or each word's likeliest tag."),
    ] = "viterbi"
    min_score: Annotated[
        float | None, task_flag("SCORE", "Take no answer whose score is below this.", least=0, most=1)
    ] = None
    pooling: Annotated[
        Literal["mean", "cls", "max", "last", "model"] | None,
        task_flag(None, "embed: how token states become one vector. model is as in sentence-transformers."),
    ] = None
    prompt: Annotated[
        str | None, prompt_flag("TEMPLATE", "Answer with no training, such as 'Review: {text}\\nIt was {label}'.")
    ] = None
    label_words: Annotated[
        str | None,
        prompt_flag("WORDS", "Each label's word, such as 0=bad,1=good, for a prompt or an entailment model."),
    ] = None
    shots: Annotated[
        str | int | None, prompt_flag("K", "Solved examples before each question. eval takes a list, such as 0,1,4,16.")
    ] = None
    examples: Annotated[
        Data | None, prompt_flag("FILE", "Labelled data to draw those from. Default: the train split.", stdin="data")
    ] = None
    calibrate: Annotated[
        bool, prompt_flag(None, "Take out the model's leaning to some label words, as measured on an empty text.")
    ] = False
    seed: shared.Seed = 0


class AnswerOptions(InferenceOptions):
    question: Annotated[Strings, typed("qa: a question about each text.")] = None
    choice: Annotated[Strings, typed("choice: an option for each text.")] = None
    top: Annotated[int | None, task_flag("N", "Add the N best candidates.", least=1)] = None
    per_token: Annotated[bool, tolerated(None, "embed: one vector for each token, not their mean.")] = False
    on_error: Annotated[
        Literal["stop", "keep"], reading(None, "At a malformed record: stop, or keep it with an error and go on.")
    ] = "stop"

    def check(self) -> None:
        super().check()
        self.at_most_one(("per_token", "pooling"), "say which vectors to give")
        if len(as_tuple(self.choice)) == 1:
            raise InputError("give --choice once for each option, and so at least twice.")
        if not all(part.strip() for part in (*as_tuple(self.choice), *as_tuple(self.question))):
            raise InputError("a --choice or a --question cannot be empty.")
        if self.choice and self.choice_column:
            raise InputError("give the options either with --choice or with --choice-column, not both.")


class LoadOptions(AnswerOptions):
    """Load a model once, to answer often and from any thread."""

    model: shared.Model = field(default=None, kw_only=False)

    def check(self) -> None:
        super().check()
        if max(self.gpus or 1, self.procs or 1) > 1:
            raise InputError("a loaded model runs on one device. Load one for each, or use `lmcli.predict` with gpus=.")
        if len(as_tuple(self.question)) > 1:
            raise InputError("a loaded model takes one question for all texts. Or give each record its own 'question'.")


class PredictOptions(AnswerOptions):
    """Answer each record, as the records come.

    A terminal shows the answers in place; a pipe or a file gets one JSON line for each record.
    """

    examples_of_use = (
        '--model runs/ner-001 --text "Ada Byron lived in London."',
        "tickets.csv --model runs/classify-001 --output-format csv -o routed.csv",
    )
    input: Annotated[Data | None, argument("INPUT", shared.INPUT)] = field(default=None, kw_only=False)
    text: shared.Texts = None
    text_pair: Annotated[Strings, typed("The second text of a pair, one for each --text.", misfit=None)] = None
    documents: Annotated[
        str | None, reading("RULE", "What a record is in plain text: file, blank, wiki, or a regex for a first line.")
    ] = None
    output_key: Annotated[str, output("KEY", "The field that takes the answer.")] = "prediction"

    def check(self) -> None:
        texts, questions = len(as_tuple(self.text)), len(as_tuple(self.question))
        if self.text is not None and self.input is not None:
            raise InputError("give either an input file or --text, not both.")
        self.at_most_one(("text", "documents"), "say what the records are")
        if self.text_pair is not None and len(as_tuple(self.text_pair)) != texts:
            raise InputError("each --text needs one --text-pair.")
        if questions > 1 and texts not in (1, questions):
            raise InputError("give one --question for all texts, several for one --text, or one for each --text.")
        if self.text is None and str("-" if self.input is None else self.input) == str(self.examples) == "-":
            raise InputError("the input and --examples cannot both be stdin. Name a file for one.")
        super().check()


class EvalOptions(InferenceOptions, shared.CorpusReading, shared.Masking):
    """Score a model."""

    examples_of_use = (
        "data/conll --model runs/ner-001 --errors mistakes.jsonl",
        "data/reviews -m openai-community/gpt2 --prompt '{text} It was {label}' --shots 0,4",
    )
    data: Annotated[Data | None, argument("DATA", f"{shared.DATA} Default: the model's held-out data.")] = field(
        default=None, kw_only=False
    )
    more: Annotated[Places, argument("FILE", "minimal-pairs: further files.", repeats=True)] = field(
        default=(), kw_only=False
    )
    task: Annotated[str | None, Flag("Task", None, _TASK, tasks_of="eval")] = None
    split: Split = None
    stride: Annotated[
        int | None, task_flag("N", "clm: tokens from one window to the next. Default: no overlap.", least=1)
    ] = None
    extremes: shared.Extremes = None
    errors: Annotated[
        Place | None, output("FILE", "Write the mistakes as JSONL, the most confident first.", misfit="refuse")
    ] = None
    overwrite: shared.Overwrite = False
    cache_dir: shared.CacheDir = None

    def check(self) -> None:
        super().check()
        self.more = list(as_tuple(self.more))
        if self.more and self.task != "minimal-pairs":
            raise InputError("eval scores one file or folder at a time. Only --task minimal-pairs takes several.")
        if self.overwrite and self.errors is None:
            raise InputError("--overwrite replaces the file of --errors, and none is named.")
