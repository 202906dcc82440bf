"""`lmcli corpus filter`: keep the documents that pass the rules, and a classifier if one is named."""

from functools import partial

from lmcli import events
from lmcli.corpus.quality.rules import DEFAULT_RULES, RULES, judge, limits_in_force
from lmcli.corpus.sieve import sift
from lmcli.data.files.lines import read_lines
from lmcli.errors import InputError
from lmcli.options.corpus import FilterOptions
from lmcli.options.fields import as_list, as_tuple
from lmcli.results import CorpusResult
from lmcli.stages.api import command
from lmcli.stages.corpus.run import CorpusRun


def _bad_words(options: FilterOptions) -> list[str]:
    if options.bad_words is None:
        return []
    if not (phrases := list(filter(None, map(str.strip, read_lines(options.bad_words))))):
        raise InputError("is empty. --bad-words takes a word or a phrase on each line.", options.bad_words)
    return phrases


def _warn_of_a_ruling_rule(result: CorpusResult, limits: dict[str, float]) -> None:
    for name, count in result["reasons"].items():
        if name in limits and 2 * count > result["read"]:
            unit = "--documents for longer documents, " * (name in ("min-words", "min-sentences"))
            events.warn(
                f"{name} alone rejected {count / result['read']:.0%}. If the rule does not suit this text, "
                f"try {unit}--limit {name}=VALUE (now {limits[name]:g}) or --skip {name}."
            )


@command(FilterOptions)
def corpus_filter(options: FilterOptions) -> CorpusResult:
    rules = as_list(options.rules) or (() if options.model else DEFAULT_RULES)
    limits, bad_words = limits_in_force(rules, as_list(options.skip), as_list(options.limit)), _bad_words(options)
    if options.dry_run:
        bounds = {name: {"least" if RULES[name].is_least else "most": limit} for name, limit in limits.items()}
        return {"kind": "plan", "rules": bounds, "bad_words": len(bad_words), "keep": list(as_tuple(options.keep))}
    run = CorpusRun("filter", options)
    rules_work = partial(judge, limits, bad_words)
    if options.model is None:
        run.sift(rules_work)
    else:
        from lmcli.stages.corpus.classifier import ClassifierStep

        classifier = ClassifierStep(options)
        if not limits:
            events.note("The model alone decides. To apply rules before it, name them with --rules.")
        with run.outputs.writing() as outputs:
            for _, sifted in run.through(rules_work):
                outputs.take_rejects(sifted)
                outputs.take(sift(b"".join(sifted.parts[1:]), classifier))
        classifier.model.predictor.report_cuts("documents")
    result = run.outputs.account("filter", "lines")
    _warn_of_a_ruling_rule(result, limits)
    return result
