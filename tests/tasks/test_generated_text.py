"""BLEU, chrF and ROUGE-L, against their libraries' own entry points."""

import random

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from lmcli.tasks.metrics.generated_text import TextMetrics
from lmcli.tasks.metrics.report import Report
from tests.data.tokenizer.fixtures import paragraphs


def scored(predicted, targets):
    metrics = TextMetrics(targets)
    return Report.of(len(targets), *metrics.statistics(predicted), protocol=metrics.signatures())


def test_scores_and_intervals_are_those_of_the_libraries():
    targets, rng = [*paragraphs(150, sentences=2), "It's snake_case, 2.5 o'clock!"], random.Random(0)
    predicted = [" ".join(word for word in text.split() if rng.random() < 0.8) for text in targets]
    predicted[0], predicted[1] = "", f" {targets[1]}\n"
    report, rouge, pairs = (
        scored(predicted, targets),
        RougeScorer(["rougeL"]),
        list(zip(targets, predicted, strict=True)),
    )
    assert report.metrics["exact_match"] == np.mean([target == text.strip() for target, text in pairs]) > 0
    assert report.metrics["rouge_l"] == pytest.approx(np.mean([rouge.score(*own)["rougeL"].fmeasure for own in pairs]))
    for name, metric in (("bleu", sacrebleu.BLEU()), ("chrf", sacrebleu.CHRF())):
        assert report.metrics[name] == pytest.approx(metric.corpus_score(predicted, [targets]).score)
        assert report.protocol[name] == str(metric.get_signature())
        low, high = report.intervals()[name]
        assert (high - low) / 2 == pytest.approx(metric.corpus_score(predicted, [targets], 1000)._ci, rel=0.15)


@pytest.mark.parametrize(
    ("predicted", "target", "tokenizer", "rouge"),
    [
        ("Собака бежит по мокрой траве", "собака бежит по мокрой дороге", "13a", 4 / 5),
        ("कुत्ता गीली घास पर दौड़ता", "कुत्ता गीली घास पर सोता", "13a", 4 / 5),
        ("一只狗在草地上跑。", "一只狗在草地上睡。", "zh", 7 / 8),
        ("いぬがくさをはしる", "ねこがくさをはしる", "char", 7 / 9),
    ],
)
def test_other_scripts_are_scored_by_their_words(predicted, target, tokenizer, rouge):
    report = scored([predicted], [target])
    assert f"|tok:{tokenizer}|" in report.protocol["bleu"]
    assert report.metrics["rouge_l"] == pytest.approx(rouge)
    assert 30 < report.metrics["bleu"] < 100
