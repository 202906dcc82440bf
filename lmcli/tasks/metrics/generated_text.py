"""Scores of generated texts against their targets, by sacreBLEU and rouge-score, which take seconds to import."""

import re
import unicodedata
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from lmcli.tasks.metrics.intervals import Statistic, means, summed

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# Kana, Thai, Lao, Tibetan, Burmese and Khmer, which like Chinese put no spaces between words.
_OTHER_UNSPACED = "\u3040-\u30ff\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
_WORD = re.compile(f"[{_HAN}{_OTHER_UNSPACED}]|[^ {_HAN}{_OTHER_UNSPACED}]+")
_TELLING_SHARE = 0.1  # of the characters, from which a script decides how the texts are cut


class _WordsOfAnyScript:
    """rouge-score's own tokenizer keeps only a to z and digits. On ASCII this one gives the same words."""

    @staticmethod
    def tokenize(text: str) -> list[str]:
        return _WORD.findall("".join(own if unicodedata.category(own)[0] in "LMN" else " " for own in text.lower()))


def _bleu_tokenizer(targets: Sequence[str]) -> str:
    """The usual one cuts at spaces, and would take a Chinese sentence for one word."""
    text = "".join(targets)
    han, other = (len(re.findall(f"[{script}]", text)) for script in (_HAN, _OTHER_UNSPACED))
    if han + other <= _TELLING_SHARE * len(text):
        return "13a"
    return "char" if other > _TELLING_SHARE * (han + other) else "zh"


class TextMetrics:
    """Exact match, BLEU, chrF and ROUGE-L against these targets. Spaces around a text do not count."""

    def __init__(self, targets: Sequence[str]):
        from rouge_score.rouge_scorer import RougeScorer
        from sacrebleu.metrics import BLEU, CHRF

        self._targets = [target.strip() for target in targets]
        self._bleu, self._chrf = BLEU(tokenize=_bleu_tokenizer(targets), force=True), CHRF()
        self._rouge = RougeScorer(["rougeL"], tokenizer=_WordsOfAnyScript())

    def _of_corpus(self, name: str, metric: Any, texts: list[str]) -> Statistic:
        """These two methods are how sacreBLEU's own bootstrap counts each sentence's n-grams once."""

        def formula(sums: np.ndarray) -> dict[str, np.ndarray]:
            return {name: np.array([metric._compute_score_from_stats(row).score for row in sums.tolist()])}

        return summed(metric._extract_corpus_statistics(texts, [self._targets]), formula)

    def statistics(self, predicted: Sequence[str]) -> list[Statistic]:
        texts = [text.strip() for text in predicted]
        pairs = list(zip(self._targets, texts, strict=True))
        return [
            means(exact_match=[target == text for target, text in pairs]),
            self._of_corpus("bleu", self._bleu, texts),
            self._of_corpus("chrf", self._chrf, texts),
            means(rouge_l=[self._rouge.score(*pair)["rougeL"].fmeasure for pair in pairs]),
        ]

    def sentence_chrf(self, predicted: str, target: str) -> float:
        return self._chrf.sentence_score(predicted, [target]).score

    def signatures(self) -> dict[str, str]:
        """Known once `statistics` has been called."""
        return {
            "bleu": self._bleu.get_signature().format(),
            "chrf": self._chrf.get_signature().format(),
            "rouge_l": f"mean F1|case:lc|stem:no|tok:words of any script|version:{version('rouge-score')}",
        }
