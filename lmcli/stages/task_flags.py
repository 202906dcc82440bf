"""The flags of `eval` and `predict` that only some tasks take."""

from lmcli import events
from lmcli.errors import InputError
from lmcli.stages.options import EvalOptions, PredictOptions, flag_name
from lmcli.stages.supervised import SUPERVISED_TASKS

_PROMPTED = ("classify with --prompt", "choice by a language model")
_LABELS, _OPTIONS = _PROMPTED
_LABELLED = (*SUPERVISED_TASKS, *_PROMPTED)

# Among the fine-tuned tasks, `supervised_task` is stricter, since it knows the kind of head.
_TASKS_OF_FLAG = {
    **dict.fromkeys(("shots", "examples"), _PROMPTED),
    **dict.fromkeys(("overlap", "max_answer_length", "question"), ("qa",)),
    **dict.fromkeys(("choice", "choice_column"), ("choice", _OPTIONS)),
    **dict.fromkeys(("long_text", "multi_label"), ("classify",)),
    **dict.fromkeys(("label_words", "calibrate"), (_LABELS,)),
    "extremes": ("classify", _LABELS),
    "stride": ("clm",),
    "top": ("classify", "qa", "choice", "mlm", *_PROMPTED),
    "min_score": _LABELLED,
    "errors": (*_LABELLED, "lambada"),
}
# Scripts pass these to any task and must keep working, so they get a warning and not a refusal.
_TASKS_OF_TOLERATED_FLAG = {
    **dict.fromkeys(("mask_rate", "whole_word"), ("mlm", "nsp")),
    **dict.fromkeys(("max_new_tokens", "temperature", "top_k", "top_p"), ("clm",)),
    "documents": ("mlm", "nsp", "clm"),
    "split": _LABELLED,
    "decode": ("ner",),
    "per_token": ("embed",),
}


def check_flags(task: str, is_prompted: bool, options: EvalOptions | PredictOptions) -> None:
    here = (_OPTIONS if task == "choice" else _LABELS) if is_prompted else task
    defaults = type(options)()
    for name, tasks in (_TASKS_OF_FLAG | _TASKS_OF_TOLERATED_FLAG).items():
        if here in tasks or getattr(options, name, None) in (getattr(defaults, name, None), [], ()):
            continue
        misfit = f"{flag_name(name)} belongs to {', '.join(tasks)}, and the task here is {here}."
        if name in _TASKS_OF_FLAG:
            raise InputError(misfit)
        events.warn(f"{misfit} It has no effect.")
