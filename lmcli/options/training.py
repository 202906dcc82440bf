"""The options of `pretrain` and `finetune`."""

from collections.abc import Iterable
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from lmcli.errors import InputError
from lmcli.options import shared
from lmcli.options.fields import Data, Flag, Options, Place, as_list, flag_name, parse_count, parse_duration, parse_name
from lmcli.options.shared import argument, hardware, places, task_flag

length, step, shape = partial(Flag, "Length"), partial(Flag, "Step"), partial(Flag, "Shape")
saving, trials = partial(Flag, "Checkpoints", free=True), partial(Flag, "Trials")

Objective = Literal["mlm", "clm", "nsp"]
Epochs = Annotated[float | None, length("N", "Train for this many passes over the data.", above=0)]
Tokens = Annotated[str | int | None, length("COUNT", "Train on this many tokens, such as 20M.", parse=parse_count)]
Time = Annotated[
    str | float | None, length("TIME", "Fit the schedule to this time, such as 10m.", parse=parse_duration)
]
Lora = Annotated[
    int | None, step("RANK", "Freeze --model and train a LoRA adapter; the result has both, merged.", least=1)
]
Shard = Annotated[bool, hardware(None, "Split the weights and the optimizer's state among the ranks, to fit more.")]


def parse_seeds(given: Any, flag: str) -> list[int]:
    names = as_list(given)
    if not all(map(str.isdecimal, names)) or not 1 < len(set(map(int, names))) == len(names):
        raise InputError(f"{flag} takes two or more different whole numbers, such as 1,2,3, not '{','.join(names)}'.")
    if max(seeds := list(map(int, names))) > shared.LARGEST_SEED:
        raise InputError(f"{flag} must be at most {shared.LARGEST_SEED}, not {max(seeds)}.")
    return seeds


class RecipeOptions(Options):
    recipe: Annotated[
        Literal["fast", "paper"], step(None, "The settings that learn most per minute, or the papers' own.")
    ] = "fast"
    batch: Annotated[
        int | None, step("N", "Sequences in a step, over all ranks. Default: to suit the model and the GPUs.", least=1)
    ] = None


class CorpusTraining(RecipeOptions, shared.CorpusReading):
    arch: Annotated[
        Literal["bert", "gpt1", "modernbert", "llama"] | None, shape(None, "The layout. Default: the recipe's.")
    ] = None
    cache_dir: shared.CacheDir = None


class RunOptions(RecipeOptions, shared.FolderOutput):
    """Of one training, or of each in a sweep."""

    dev: Annotated[Data | None, places("FILE", "Held-out data to score while training.", stdin="data")] = None
    lr: Annotated[float | None, step("RATE", "The peak learning rate.", above=0)] = None
    warmup: Annotated[float | None, step("N", "Warm-up steps; below 1, a share of the run.", least=0)] = None
    weight_decay: Annotated[float | None, step("RATE", "Decoupled weight decay, on matrices only.", least=0)] = None
    dropout: Annotated[float | None, step("RATE", "On embeddings, attention and residual branches.", least=0)] = None
    optimizer: Annotated[
        Literal["adamw", "muon"] | None, step(None, "muon works on the blocks' matrices, with AdamW on the rest.")
    ] = None
    seed: shared.TrainingSeed = 0
    micro_batch_tokens: Annotated[
        int | None, hardware("N", "Tokens in one forward pass. Default: what fits.", least=1)
    ] = None
    activation_checkpointing: Annotated[
        bool, hardware(None, "Recompute activations: far less memory, a third more time.")
    ] = False
    compile: Annotated[
        Literal["auto", "on", "off"],
        hardware(None, "torch.compile the step. auto does on a GPU, if the run is long enough to repay it."),
    ] = "auto"
    resume: Annotated[bool, saving(None, "Continue this command's run, or start it, or reprint its result.")] = False
    stop_after: Annotated[
        str | float | None,
        saving("TIME", "Save and leave after this time, to go on with --resume.", parse=parse_duration),
    ] = None
    save_interval: Annotated[str | float, saving("TIME", "The time between checkpoints.", parse=parse_duration)] = "10m"
    dry_run: shared.DryRun = False


class TrainingOptions(RunOptions, shared.ModelOptions):
    steps: Annotated[int | None, length("N", "Train for this many steps.", least=1)] = None
    epochs: Epochs = None
    tokens: Tokens = None
    time: Time = None
    save_every: Annotated[int | None, saving("STEPS", "Also save a checkpoint every so many steps.", least=1)] = None
    keep_checkpoints: Annotated[int, saving("N", "Keep the newest N after the run ends.", least=0)] = 0
    eval_every: Annotated[
        int | None,
        saving(
            "STEPS",
            "Score held-out data so often. Default: each epoch, or tenth of a pretraining.",
            least=1,
            free=False,
        ),
    ] = None
    log_every: Annotated[
        int | None, saving("STEPS", "Steps to a line of metrics.jsonl. Default: 10, or 1 in a short run.", least=1)
    ] = None

    def check(self) -> None:
        self.at_most_one(("steps", "epochs", "tokens", "time"), "give the length of the run")


class PretrainingInputs(CorpusTraining, shared.Masking):
    objective: Annotated[Objective, argument(None, "")] = field(kw_only=False)
    corpus: Annotated[Data, argument("CORPUS", f"{shared.CORPUS} Default: the tokenizer's.", repeats=True)] = field(
        default=(), kw_only=False
    )

    def check(self) -> None:
        super().check()
        if self.objective == "clm" and (self.mask_rate or self.whole_word):
            raise InputError("clm masks nothing: --mask-rate and --whole-word belong to mlm and nsp.")


class PretrainOptions(PretrainingInputs, TrainingOptions):
    """Train a language model, from nothing or from --model.

    mlm fills masks, as BERT does; nsp adds next-sentence prediction; clm writes left to right, as GPT does.
    """

    examples_of_use = ("mlm corpus.txt --size mini --time 10m",)
    size: Annotated[
        Literal["tiny", "mini", "small", "base", "large"] | None,
        shape(None, "2x128, 4x256, 6x512, 12x768 or 24x1024. Default: to suit the corpus and the length."),
    ] = None
    layers: Annotated[int | None, shape("N", "The number of blocks.", least=1, most=10_000)] = None
    width: Annotated[int | None, shape("N", "The hidden size.", least=1, most=1_000_000)] = None
    heads: Annotated[int | None, shape("N", "Attention heads. Default: heads of 64.", least=1)] = None
    lora: Lora = None
    shard: Shard = False
    add_tokens: Annotated[
        str | int | Path | None,
        Flag("Tokenizer", "N|FILE", "Add the corpus's N commonest missing words, or a file's.", parse=parse_name),
    ] = None

    def check(self) -> None:
        super().check()
        if self.add_tokens is not None and self.model is None:
            raise InputError("--add-tokens extends a trained model's tokenizer. Name the model with --model.")
        if self.add_tokens is not None and self.lora:
            raise InputError("new tokens must learn their embeddings, which --lora leaves as they are. Choose one.")
        if self.model is not None and (fixed := [item.name for item in self.given() if item.flag.group == "Shape"]):
            raise InputError(f"--model keeps that model's layout, so {flag_name(fixed[0])} cannot be given with it.")
        if self.lora and self.model is None:
            raise InputError("--lora adapts a trained model. Name one with --model.")


class FinetuneOptions(TrainingOptions, shared.HeadOptions):
    """Teach a pretrained model a task from labelled data.

    classify gives a text or a pair one label, several, or a number; ner finds entities; tag labels each word;
    qa finds a question's answer in a text; choice picks one of several options; seq2seq writes a text for another.
    """

    examples_of_use = (
        "ner data/conll --model google-bert/bert-base-cased",
        "classify tickets.xlsx --text-column Body --label-column Team",
    )
    task: Annotated[str, argument(None, "", tasks_of="finetune")] = field(kw_only=False)
    data: Annotated[Data, argument("DATA", shared.DATA, repeats=True)] = field(kw_only=False)
    regression: Annotated[bool, task_flag(None, "classify: predict a number, even if the labels are whole.")] = False
    no_regression: Annotated[
        bool, task_flag(None, "classify: take the labels as classes, even if they have fractions.")
    ] = False
    class_weights: Annotated[bool, task_flag(None, "classify, tag: weigh each class by its rarity.")] = False
    extremes: shared.Extremes = None
    symmetric: Annotated[bool, task_flag(None, "classify: read a pair in both orders, and pool the two.")] = False
    prompt: Annotated[
        str | None, task_flag("TEMPLATE", "seq2seq: the model's input, such as 'summarize: {text}'. It is stored.")
    ] = None
    from_scratch: Annotated[
        bool, step(None, "Keep the model's shape and tokenizer but not its weights, as a baseline.")
    ] = False
    lm_weight: Annotated[
        float | None, step("WEIGHT", "A decoder's language-model loss counts this much beside the task's.", least=0)
    ] = None
    freeze: Annotated[bool, step(None, "Train only the head, on features that are computed once.")] = False
    lora: Lora = None
    shard: Shard = False
    head: Annotated[Literal["linear", "bilstm"], step(None, "bilstm puts a BiLSTM under the classifier.")] = "linear"
    folds: Annotated[
        int | None, trials("K", "Cross-validate in K folds, and then train on all of the data.", least=2)
    ] = None
    errors: Annotated[
        Place | None, trials("FILE", "With --folds: write the rows whose labels are likeliest wrong.", parse=parse_name)
    ] = None
    seeds: Annotated[
        str | Iterable[int] | None,
        trials("LIST", "Train once with each seed, such as 1,2,3, and keep the first model.", parse=parse_seeds),
    ] = None

    def check(self) -> None:
        super().check()
        self.at_most_one(("folds", "seeds"), "repeat the run")
        self.at_most_one(("folds", "dev"), "say what is held out")
        if self.errors is not None and not self.folds:
            raise InputError("--errors lists the mistakes of a cross-validation. Add --folds 5, or use `lmcli eval`.")
        self.at_most_one(("regression", "no_regression", "extremes", "multi_label"), "say what the labels are")
        self.at_most_one(("lora", "freeze"), "say which weights are trained")
        if self.shard and (self.freeze or self.head == "bilstm"):  # cuDNN moves an LSTM's weights behind FSDP's back
            raise InputError("--shard works with neither --freeze nor --head bilstm. Leave it out.")
        if self.lora and self.from_scratch:
            raise InputError("--lora adapts trained weights, and --from-scratch has none: choose one.")
        if self.freeze and self.recipe == "paper":
            raise InputError("--freeze has settings of its own, and --recipe paper trains a whole model: choose one.")


class DistillOptions(TrainingOptions, shared.HeadOptions):
    """Train a small, quick student to answer as a fine-tuned --model does.

    For classify, ner and tag. The texts need no labels; labels, where there are any, serve to score both models.
    """

    examples_of_use = (
        "data/reviews more-reviews.txt -m runs/classify-001 --layers 2",
        "news.txt -m dslim/bert-base-NER --student sentence-transformers/all-MiniLM-L6-v2 --dev dev.conll",
    )
    data: Annotated[Data, argument("DATA", "Lines of text, or anything that finetune reads.", repeats=True)] = field(
        kw_only=False
    )
    student: Annotated[Place | None, places("MODEL", "What the student starts from. Default: the teacher.")] = None
    layers: Annotated[
        int | None, shape("N", "Keep so many of its layers. Default: all, or a third of the teacher's.", least=1)
    ] = None
    copies: Annotated[
        int | None, length("N", "Altered copies of each text in an epoch. Default: up to 7 for ner and tag.", least=0)
    ] = None
