"""Predict the last word of a passage, as the LAMBADA benchmark does."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from lmcli.data.packing import pack
from lmcli.data.readers import stream_records
from lmcli.data.records import Record
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.model.network import Network
from lmcli.options.inference import EvalOptions
from lmcli.tasks.base import BatchRunner, EvalRunner, Example, Task, by_sequence, joined_targets
from lmcli.tasks.metrics.intervals import Scores, summed
from lmcli.tasks.metrics.mistakes import mistake
from lmcli.tasks.metrics.report import Mistake, Report
from lmcli.tasks.own_data import NAME_DATA
from lmcli.tasks.pretraining.clm import next_token_example


def _context_and_word(record: Record) -> list[str]:
    text = (record.text or "").rstrip()
    cut = max(0, text.rfind(" "))
    return [text[:cut], text[cut:]]


def _read(network: Network, examples: list[Example]) -> list[np.ndarray]:
    """For each sequence, [rows, 4]: the target's log-probability, the likeliest token's, that token, and the target."""
    packed, parts = pack(examples), []
    for hidden, targets in zip(network(packed).split(256), joined_targets(network, examples).split(256), strict=True):
        log_probs = network.lm_logits(hidden).log_softmax(dim=-1)
        best, tokens = log_probs.max(dim=-1)
        parts.append(torch.stack([log_probs.gather(1, targets[:, None])[:, 0], best, tokens, targets], dim=1))
    return by_sequence(torch.cat(parts), packed)


def _scores(sums: np.ndarray) -> Scores:
    loss, whole, last = sums[:, 1:].T / sums[:, 0]
    return {"loss": loss, "perplexity": np.exp(loss), "accuracy": whole, "last_token_accuracy": last}


class LastWord(Task):
    name = "lambada"
    head = "lm"
    model_kinds = ("decoder",)
    flags = ("errors",)

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        if options.data is None:
            raise InputError(f"lambada needs a file of passages. {NAME_DATA}")
        data = str(options.data)
        records = [record for record in stream_records(data, options.reading) if (record.text or "").strip()]
        if not records:
            raise InputError("holds no passage.", data)
        return "test", [cls(model.tokenizer, model.sequence_length(options.max_length)).evaluate(records, run)]

    def _example(self, record: Record) -> Example:
        context, word = self.tokenizer.encode_ids(_context_and_word(record))
        if not context or not 0 < len(word) <= self.room():
            raise InputError("a passage needs some text, a space, then its last word.", record.source, record.line)
        self.counts["cut"] += len(context) + len(word) - 1 > self.room()
        return next_token_example(self.tokenizer, np.array((context + word)[-self.room() - 1 :]), len(word))

    def _mistakes(self, records: Sequence[Record], scores: Sequence[np.ndarray]) -> Iterator[Mistake]:
        """What is predicted is the model's own tokens, up to the first wrong one."""
        for record, rows in zip(records, scores, strict=True):
            if len(wrong := np.flatnonzero(rows[:, 2] != rows[:, 3])):
                (context, word), own = _context_and_word(record), rows[: wrong[0] + 1]
                guess = self.tokenizer.decode(own[:, 2])
                yield mistake(record, word.strip(), guess.strip() or guess, np.exp(own[:, 1].sum()), text=context)

    def evaluate(self, records: Sequence[Record], run: BatchRunner) -> Report:
        scores = [rows.astype(np.float64) for rows in run(_read, [self._example(record) for record in records])]
        self.report_cuts("passages")
        table = [(1, -rows[:, 0].sum(), all(rows[:, 2] == rows[:, 3]), rows[-1, 2] == rows[-1, 3]) for rows in scores]
        protocol = {
            "max_length": self.max_length,
            "target": "the text after the last space; loss and perplexity are per word",
            "accuracy": "every token of the word is the likeliest, given the true ones before it",
        }
        return Report.of(
            len(scores),
            summed(table, _scores),
            protocol=protocol,
            unit="passage",
            mistakes=lambda: self._mistakes(records, scores),
        )


TASK = LastWord
