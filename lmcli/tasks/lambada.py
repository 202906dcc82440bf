"""Predict the last word of a passage, as the LAMBADA benchmark does."""

from collections.abc import Sequence

import numpy as np

from lmcli.data.records import Record
from lmcli.errors import InputError
from lmcli.tasks.base import Example, Report, Run, Task, perplexity, ratio, read_target_scores
from lmcli.tasks.clm import next_token_example


class LastWord(Task):
    def _example(self, record: Record) -> Example:
        text = (record.text or "").rstrip()
        cut = max(0, text.rfind(" "))
        context, word = self.tokenizer.encode_ids([text[:cut], text[cut:]])
        if not context or not 0 < len(word) <= self.room():
            raise InputError("a passage needs some text, a space, then its last word.", record.source, record.line)
        self.cut_count += len(context) + len(word) - 1 > self.room()
        return next_token_example(self.tokenizer, np.array((context + word)[-self.room() - 1 :]), len(word))

    def evaluate(self, records: Sequence[Record], run: Run) -> Report:
        scores = list(run(read_target_scores, [self._example(record) for record in records]))
        self.report_cuts("passages")
        loss, count = -sum(word[:, 0].sum() for word in scores), len(scores)
        metrics = {
            "loss": ratio(loss, count),
            "perplexity": perplexity(loss, count),
            "accuracy": ratio(sum(bool(word[:, 1].all()) for word in scores), count),
            "last_token_accuracy": ratio(sum(word[-1, 1] for word in scores), count),
        }
        protocol = {
            "max_length": self.max_length,
            "target": "the text after the last space; loss and perplexity are per word",
            "accuracy": "every token of the word is the likeliest, given the true ones before it",
        }
        return Report(count, metrics, protocol=protocol)
