"""What the fine-tuning tasks share: labelled records in, examples and a report out."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor

from lmcli.data.records import Record, Shape
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.config import Head, ModelConfig
from lmcli.model.network import Network
from lmcli.tasks.base import Example, Predictor, Report, Run


class SupervisedTask(Predictor):
    shape: ClassVar[Shape]
    head: ClassVar[Head]
    main_metric: ClassVar[str]  # picks the best epoch

    def __init__(self, tokenizer: Tokenizer, max_length: int, config: ModelConfig):
        super().__init__(tokenizer, max_length)
        self.config = config
        self.labels = config.labels

    @staticmethod
    @abstractmethod
    def labels_of(records: Sequence[Record]) -> tuple[str, ...]:
        """The outputs of a head for this training split."""

    @abstractmethod
    def training_examples(self, records: Sequence[Record]) -> list[Example]: ...

    @abstractmethod
    def scorer(self, records: Sequence[Record], known_to: str) -> Callable[[Run], Report]:
        """Check and encode labelled records now, to score them later. `known_to` names whose labels count."""

    @abstractmethod
    def target_counts(self, examples: Sequence[Example]) -> list[int]: ...

    @abstractmethod
    def summed_losses(self, network: Network, examples: Sequence[Example]) -> list[Tensor]: ...
