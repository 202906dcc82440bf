"""`lmcli distill`: a teacher labels the texts once, and a smaller student is fine-tuned on its logits."""

import time
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from lmcli import events
from lmcli.data.augmentation import altered_copies
from lmcli.data.files.names import is_pipe
from lmcli.data.readers import NoLabelsError, detect_shape, stream_records
from lmcli.data.records import Record
from lmcli.data.splits import Split, evaluation_split, has_splits, hold_out, named_paths, training_splits
from lmcli.errors import InputError
from lmcli.inference.runner import Runner
from lmcli.kernels.int8 import largest_weight
from lmcli.model.config import Problem
from lmcli.model.files.stored import StoredModel
from lmcli.model.init.weights import first_layers
from lmcli.model.network import Network
from lmcli.model.placement import Placement
from lmcli.model.quantisation import quantise
from lmcli.options.fields import as_names
from lmcli.options.inference import EvalOptions
from lmcli.options.training import DistillOptions, FinetuneOptions
from lmcli.results import DistillResult
from lmcli.stages.api import command
from lmcli.stages.inputs import newest_model
from lmcli.stages.on_ranks import run_placed
from lmcli.stages.train.finetune import Finetuning
from lmcli.tasks.own_data import content_hash, own_split
from lmcli.tasks.registry import check_flags, task_of_model
from lmcli.tasks.supervised.common.base import SupervisedTask, TaskSettings
from lmcli.tasks.supervised.common.imitation import Imitation
from lmcli.training.loop import TrainingJob

_TIMED_RECORDS = 512
_ENOUGH_TEXTS = 30_000
_STORED_DATA = ("data", "dev", "read_options")


@command(DistillOptions, keeps_data=True)
def distill(options: DistillOptions) -> DistillResult:
    (result,) = run_placed(_Distilling.result, options)
    return result


def _outside(dev: Split | None, records: list[Record]) -> list[Record]:
    scored = {(record.whole_text, record.text_pair) for record in (dev.records if dev else ())}
    return [record for record in records if (record.whole_text, record.text_pair) not in scored]


class _Distilling(Finetuning):
    learns_from_labels = False

    def __init__(self, options: DistillOptions, placement: Placement):
        self.given, self._names = options, as_names(options.data)
        placement.check_shared(*self._names)
        self.teacher = StoredModel.open(options.model or placement.ranks.from_leader(newest_model), options.tokenizer)
        task = task_of_model(None, self.teacher, "predict")
        if not (issubclass(task, SupervisedTask) and task.can_teach):
            cause = f"is a model for {task.name}, and a teacher is one for classify, ner or tag."
            raise InputError(f"{cause} Run `lmcli finetune` first.", self.teacher.name)
        kind = task.kind_for(self.teacher.config.problem)
        check_flags([kind], options, "finetune")
        self._teaching = kind.predictor(self.teacher, options)
        as_finetuning = options.as_options(FinetuneOptions, task=task.name, data=self._names[0])
        # The teacher's logits already keep a student from being too sure, and a step without dropout is quicker.
        as_finetuning.dropout = options.dropout or 0.0
        super().__init__(as_finetuning, placement)
        if self.versions > 1 and options.recipe == "fast":  # with fewer repeats, there is less to learn by heart
            self.recipe = replace(self.recipe, lr=2 * self.recipe.lr)
        self.contents |= {"the training data": self._texts_hash, "the teacher": self.teacher.weights_hash}
        self.contents |= {"the student's depth": str(self.source.config.layers), "--copies": str(self.versions - 1)}
        self.contents |= {} if self._scored_on else {"the dev data": None}  # its labels may round otherwise
        self.inputs |= dict.fromkeys(
            map(str, self.teacher.folder.absolute().glob("*.safetensors")), self.contents["the teacher"] or ""
        )

    def _labelled_dev(self, name: str) -> Split | None:
        """That of DATA, if it has labels which the teacher knows."""
        if is_pipe(name) or not (has_splits(name) or detect_shape(name, self.reading)):
            return None
        try:
            with events.only_progress():
                dev = training_splits(name, self._teaching.shape, self.reading, seed=self.options.seed)[1]
                self._teaching.scorer(dev.records, "the teacher's")
        except InputError as error:
            if not isinstance(error, NoLabelsError):
                events.warn(f"{error} Only its texts are used.")
            return None
        return dev

    def _dev(self) -> Split | None:
        """--dev, or a dev split of DATA, or the teacher's own. The teacher may have seen the rest of DATA."""
        if given := self.dev_data:
            self._scored_on = self.stored_data([given], given)
            split = "dev" if has_splits(given) else None
            return evaluation_split(given, self._teaching.shape, self.reading, split=split)
        name, dev = next(((name, dev) for name in self._names if (dev := self._labelled_dev(name))), ("", None))
        if dev is None or dev.held_out:
            with suppress(InputError):
                own = own_split(self.teacher, self.task, self._teaching.shape, EvalOptions(split="dev"))
                stored = self.teacher.settings
                self._split_seed = stored.get("split_seed", stored["plan"]["seed"])
                self._scored_on = {key: stored[key] for key in _STORED_DATA}
                return own
        self._scored_on = self.stored_data([name], None) if dev else {}
        return dev

    def _texts(self, dev: Split | None) -> Split:
        """All of DATA but what is scored."""
        task, paths = self._teaching, [path for name in self._names for path in named_paths(name, "train")]
        streams = (
            stream_records(path, self.reading, pairs=bool(task.takes_pairs), shape=task.input_shape) for path in paths
        )
        every = [record for record in chain.from_iterable(streams) if record.whole_text.strip()]
        records = _outside(dev, every)
        if not records:
            raise InputError(f"holds no text to learn from{' but those of dev' * bool(every)}.", self._names[0])
        if len(records) < len(every):
            events.note(f"{len(every) - len(records):,} of the texts are in dev, so the student does not see them.")
        return Split("train", records, paths)

    def _usual_copies(self, records: list[Record]) -> int:
        # Replacing the one word of a text without spaces gives nothing new.
        if self.options.recipe == "paper" or 2 * sum(" " in record.whole_text for record in records) < len(records):
            return 0
        return min(self._teaching.most_copies, max(0, _ENOUGH_TEXTS // len(records) - 1))

    def _with_copies(self, records: list[Record], dev: Split) -> list[Record]:
        copies = self._usual_copies(records) if self.given.copies is None else self.given.copies
        self.versions, self.examples_noun = 1 + copies, "texts and copies" if copies else "texts"
        if added := _outside(dev, altered_copies(records, copies, self.options.seed)):
            events.note(f"The student also gets {len(added):,} altered copies of the texts; --copies 0 gives none.")
        return records + [record for record in added if not self._teaching.problem(record)]

    def read_data(self) -> Problem:
        self.reading, self._scored_on = self._teaching.reading(self.options.reading), dict[str, Any]()
        texts = self._texts(dev := self._dev())
        for record in texts.records:
            if problem := self._teaching.problem(record):
                raise InputError(problem, record.source, record.line)
        self._texts_hash = content_hash(texts)
        with events.without_notes():
            run = Runner(self.placement.place(self.teacher.network), self.placement.ranks, "Asking the teacher")
        if dev is None:
            events.note("No labels were given, so the scores say how well the student agrees with the teacher.")
            texts, dev = hold_out(
                replace(texts, records=[replace(record, label=None) for record in texts.records]), self.options.seed
            )
            dev.records = self._teaching.taught(dev.records, run)[0]
        self._teacher_metrics = self._teaching.scorer(dev.records, "the teacher's")(run).metrics
        labelling = replace(run, network=self._labelling_network())
        records, self._logits = self._teaching.taught(self._with_copies(texts.records, dev), labelling)
        self._teaching.report_cuts(self.examples_noun)
        self.train, self.dev = replace(texts, records=records), dev
        return self.teacher.config.problem

    def _labelling_network(self) -> Network:
        """On a CPU, int8 more than halves the wait, and the student hardly feels its rounding."""
        if self.placement.hardware.device.type != "cpu" or self.given.precision != "auto" or not largest_weight():
            return self.teacher.network
        quick = StoredModel.open(self.teacher.folder)
        with events.without_notes():
            self.placement.place(quick.network)
        quantise(quick)
        return quick.network

    def starting_model(self) -> StoredModel:
        # Opened anew, as the teacher's own weights have been cast for inference.
        student, layers = self.given.student, self.given.layers
        whole = StoredModel.open(student or self.teacher.folder)
        whole = whole if student else replace(whole, name=self.teacher.name)
        depth = whole.config.layers
        layers = layers or (depth if student else max(1, depth // 3))
        if layers > depth or (layers == depth and not student):
            cause = f"has {depth} layers, too few for a student of {layers}. Change --layers or --student."
            raise InputError(cause, whole.name)
        return whole if layers == depth else replace(whole, network=first_layers(whole.network, layers))

    def labels_and_settings(self, kind: type[SupervisedTask]) -> tuple[tuple[str, ...], TaskSettings]:
        return self.teacher.config.labels, replace(self._teaching.settings, class_weights=False)

    def settle(self) -> dict[str, Any]:
        settings = {key: value for key, value in super().settle().items() if key not in _STORED_DATA}
        # A student learns the teacher's calibration with its logits.
        return settings | self._scored_on | {"calibrates": False, "teacher": self.teacher.name, "texts": self._names}

    @property
    def _refits_head(self) -> bool:
        """The teacher's head reads its last layer, which a student lacks."""
        is_usual = self.options.recipe == "fast" and not self.options.dry_run
        return is_usual and self.spec.head == "token" and bool(self.teacher.settings.get("fitted_head"))

    def job(self, settings: dict[str, Any]) -> TrainingJob:
        imitation, labelled = Imitation(self.supervised), self.examples
        self.examples = imitation.examples(labelled, self._logits)
        job = replace(super().job(settings), objective=imitation)
        if self._refits_head:
            self.fit_head(job.network, labelled, settings)
        # The teacher has tuned them already, and on a CPU their update would be a third of a step.
        job.network.transformer.embeddings.requires_grad_(self.given.student is not None)
        return job

    def more_results(self, network: Network) -> dict[str, Any]:
        """Each model's quickest of three turns at predicting the same texts, on this device."""
        records: list[Record] = (self.dev.records + self.train.records)[:_TIMED_RECORDS]

        def seconds(task: SupervisedTask, own: Network) -> float:
            start = time.perf_counter()
            task.predict(records, Runner(own))
            return time.perf_counter() - start

        turns = [(seconds(self._teaching, self.teacher.network), seconds(self.supervised, network)) for _ in range(3)]
        teacher, student = map(min, zip(*turns, strict=True))
        return {"teacher_metrics": self._teacher_metrics, "speedup": round(teacher / student, 2)}
