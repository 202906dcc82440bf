"""How a pretrained model becomes one for a task: its tokenizer, its config, and the weights that it starts from."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from lmcli import events
from lmcli.data.readers.columns import listed
from lmcli.data.readers.examples.labels import label_key
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.config import Head, ModelConfig, Problem
from lmcli.model.files.folder import with_heads
from lmcli.model.files.stored import StoredModel
from lmcli.model.init.weights import add_tokens, new_network, with_new_heads
from lmcli.model.network import Network
from lmcli.options.training import FinetuneOptions
from lmcli.store.adapters import holder_of_tokenizer
from lmcli.tasks.supervised.common.delimiters import delimited_tokenizer, is_delimited
from lmcli.tasks.supervised.common.fitted_head import straighten_pooler
from lmcli.training.planning.finetuning_recipes import PAPER_LM_WEIGHT

_WIDEST_BILSTM = 384  # of each direction
_NARROWEST_FITTED_TAGGER = 384


@dataclass(frozen=True)
class Adaptation:
    source: StoredModel
    options: FinetuneOptions
    task_head: Head
    labels: tuple[str, ...]
    problem: Problem
    plain: bool = False  # no extract token and no language-model loss, as in the runs that store no task settings
    may_fit_head: bool = False

    def __post_init__(self) -> None:
        base, options, lack = self.source.config, self.options, None
        if self.task_head == "lm":
            if options.freeze or options.head != "linear" or options.lm_weight is not None:
                raise InputError("--freeze, --head and --lm-weight are for a classifier, and seq2seq has none.")
            if base.kind == "encoder":
                lack = "is an encoder, which cannot write. Name a decoder or an encoder-decoder with --model"
            elif self._lm_head_has_weights and "lm" not in base.heads and not options.from_scratch:
                lack = "has no language-model head. Start from the model that it was fine-tuned from"
        elif self.task_head == "token" and base.kind == "encoder-decoder":
            lack = "is an encoder-decoder, which has no head that labels words. Name an encoder with --model"
        if lack:
            raise InputError(f"cannot be trained for {options.task}: the model {lack}.", self.source.name)

    @cached_property
    def _classifier_config(self) -> ModelConfig:
        base = self.source.config
        head, labels = self.task_head, self.labels
        entries: dict[str, str] = {"problem_type": self.problem} if head == "sequence" else {}
        if head == "choice" and base.causal:  # transformers scores a decoder's options with a one-output classifier
            head, labels, entries = "sequence", ("score",), {"finetuning_task": "choice"}
        width = min(_WIDEST_BILSTM, base.width // 2) if self.options.head == "bilstm" else 0
        config = replace(with_heads(base, (head,), labels, **entries), bilstm_width=width)
        return replace(config, pooling="first") if width and config.pooling == "normed_mean" else config

    @cached_property
    def _kept_outputs(self) -> list[int] | None:
        """For each output, that of the stored classifier, if that one does the same job."""
        old, new = self.source.config, self._classifier_config
        jobs = {
            (config.classifier, config.bilstm_width, config.problem, config.scores_options) for config in (old, new)
        }
        if self.options.from_scratch or len(jobs) > 1 or len(old.labels) != len(new.labels) or not new.classifier:
            return None
        if not new.labels or new.problem == "regression":
            return list(range(len(self.source.network.classifier.weight)))
        if old.labels == new.labels:
            return list(range(len(new.labels)))
        known, wanted = (list(map(label_key, config.labels)) for config in (old, new))
        return list(map(known.index, wanted)) if sorted(known) == sorted(wanted) else None

    @cached_property
    def _shared_outputs(self) -> dict[int, int]:
        """Of a head for other labels: the stored output of each new one whose label it has too."""
        old, new = self.source.config, self._classifier_config
        jobs = {(config.classifier, config.bilstm_width, config.problem) for config in (old, new)}
        starts_anew = self.options.from_scratch or self.options.recipe == "paper"
        if starts_anew or len(jobs) > 1 or old.scores_options or self._tokens[1]:
            return {}
        known = {label_key(label): index for index, label in enumerate(old.labels)}
        return {index: known[key] for index, key in enumerate(map(label_key, new.labels)) if key in known}

    @cached_property
    def _tokens(self) -> tuple[Tokenizer, dict[int, int]]:
        own = self.source.tokenizer
        if self.source.config.kind != "decoder":
            return own, {}
        # A kept head goes on reading the token that it knows, and a frozen model could not learn new ones.
        may_add = self._kept_outputs is None and not (self.options.freeze or self.options.lora)
        if self.task_head not in ("token", "lm") and not self.plain and (may_add or is_delimited(own)):
            return delimited_tokenizer(holder_of_tokenizer(self.source.folder), own) if may_add else (own, {})
        # A published decoder's template has nothing between the texts of a pair, and often no pad token.
        return own.with_template("decoder"), {}

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokens[0]

    @property
    def _lm_head_has_weights(self) -> bool:
        base = self.source.config
        return not base.tied or base.lm_bias or "lm" in base.transform_before

    @cached_property
    def lm_weight(self) -> float:
        options, base = self.options, self.source.config
        lack = None
        if base.kind != "decoder":
            lack = f"the model is an {base.kind}"
        elif options.freeze:
            lack = "--freeze leaves nothing for it to train"
        elif self._lm_head_has_weights and "lm" not in base.heads and not options.from_scratch:
            lack = "the model has no language-model head"
        if options.lm_weight and lack:
            raise InputError(f"--lm-weight adds a decoder's next-token loss, and {lack}. Leave it out.")
        if options.lm_weight is not None:
            return options.lm_weight
        as_in_paper = options.recipe == "paper" and self.task_head in ("sequence", "choice") and not self.plain
        return PAPER_LM_WEIGHT if as_in_paper and not lack else 0.0

    @cached_property
    def own_pooling(self) -> str | None:
        """That of a model which was trained to give sentence vectors, if a new head is to read those."""
        source, declared = self.source, self.source.sentence_modules
        if not (self.may_fit_head and self._kept_outputs is None and self._classifier_config.can_norm_mean):
            return None
        if source.settings.get("fitted_head") and source.config.classifier == "sequence":
            return "mean" if source.config.pooling == "normed_mean" else "cls"
        # peft can add the block that takes the mean to a BERT, and to no other encoder.
        usable = ("cls",) if self.options.lora and source.config.family != "bert" else ("mean", "cls")
        return declared.pooling if declared and declared.pooling in usable and self.head_is_new else None

    @property
    def fits_head(self) -> bool:
        """A small or briefly pretrained model tags better from a longer run that also trains its embeddings."""
        config, source = self._classifier_config, self.source
        if self.task_head != "token" or config.bilstm_width or config.causal:
            return bool(self.own_pooling)
        is_large_and_published = source.manifest is None and config.width >= _NARROWEST_FITTED_TAGGER
        suits = is_large_and_published or bool(source.sentence_modules or source.settings.get("fitted_head"))
        return self.may_fit_head and self._kept_outputs is None and suits

    @cached_property
    def config(self) -> ModelConfig:
        config = self._classifier_config
        config = replace(config, pooling="normed_mean") if self.own_pooling == "mean" else config
        heads: tuple[Head, ...] = (
            (*config.heads, "lm") if self.lm_weight and self._lm_head_has_weights else config.heads
        )
        return replace(config, heads=heads, vocab_size=max(config.vocab_size, self.tokenizer.vocab_size))

    @property
    def head_is_new(self) -> bool:
        return self._kept_outputs is None and not self._shared_outputs

    @torch.no_grad()
    def keep_shared_rows(self, network: Network, fitted: bool = False) -> None:
        """Under a softmax the `fitted` rows compete with the kept ones, so they take on their centre and spread."""
        if not (shared := self._shared_outputs):
            return
        classifier, rows, factor = network.classifier, list(shared), 1.0
        for name, weight in classifier.named_parameters():
            stored = self.source.network.classifier.get_parameter(name)
            kept = stored[list(shared.values())].to(weight) / classifier.scale
            if fitted and self.problem != "multi_label_classification":
                if name == "weight" and len(rows) > 1:
                    factor = float(kept.std(dim=0).norm() / weight[rows].std(dim=0).norm().clamp(min=1e-6))
                weight.copy_((weight - weight[rows].mean(dim=0)) * factor + kept.mean(dim=0))
            weight[rows] = kept

    @torch.no_grad()
    def network(self, config: ModelConfig) -> Network:
        """`config` is this one's, with the run's dropout."""
        options, base = self.options, self.source.config
        if options.from_scratch:
            network = new_network(config, options.recipe, options.seed)
        else:
            network = with_new_heads(self.source.network, config, options.seed)
            if new_tokens := self._tokens[1]:
                add_tokens(network, {index: [other] for index, other in new_tokens.items()})
        if self._kept_outputs is not None:
            for name, weight in network.classifier.named_parameters():
                weight.copy_(self.source.network.classifier.get_parameter(name)[self._kept_outputs])
            same = "has the same labels" if config.labels else "is for the same task"
            events.note(f"The model's head {same}, so it is trained onward.")
        elif shared := self._shared_outputs:
            self.keep_shared_rows(network)
            events.note(f"The model's head keeps what it knows of {listed(config.labels[at] for at in shared)}.")
        elif base.classifier and config.classifier and not options.from_scratch:
            other = (
                f"is for other labels ({listed(base.labels)})" if base.labels != config.labels and base.labels else ""
            )
            events.note(f"The model's head {other or 'is of another kind'}, so a new one is made.")
        if self.own_pooling:
            straighten_pooler(network)
        network.transformer.requires_grad_(not options.freeze)
        return network
