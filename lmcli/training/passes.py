"""A rank's share of a step as forward passes, one for each micro-batch, and whether to compile them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from lmcli.data.packing import fill_batches
from lmcli.errors import InputError
from lmcli.model.capacity import Size
from lmcli.model.config import ModelConfig
from lmcli.model.network import Network
from lmcli.tasks.base import Criterion, Example

Pass = Callable[[], list[Tensor]]  # gives the summed terms of the loss

# Estimates, not measurements: what compiling takes with a cold cache, and the share of a step that it saves.
_COMPILE_SECONDS, _COMPILE_SECONDS_PER_LAYER = 30, 8
_SHARE_SAVED = 0.25


@runtime_checkable
class Preparing(Protocol):
    """An objective whose host work can be done ahead, and whose loss then reads tensors alone."""

    def prepare(self, network: Network, examples: Sequence[Example], capacity: Size | None = None) -> Any: ...

    def prepared_losses(self, network: Network, batch: Any) -> list[Tensor]: ...


class EagerPasses:
    def __init__(self, network: Network, objective: Criterion):
        self.network, self.objective = network, objective
        # On a CPU, a thread that works ahead would only take a core from the step.
        self.works_ahead = network.device.type == "cuda"

    @property
    def graph_count(self) -> int:
        return 0

    def prepare(self, share: Sequence[Example], most_tokens: int) -> list[Pass]:
        """May run on another thread than the passes, so it draws nothing from torch's generators."""
        return [self.eager_pass(batch) for batch in fill_batches(share, len, most_tokens)]

    def eager_pass(self, batch: list[Example]) -> Pass:
        network, objective = self.network, self.objective
        if self.works_ahead and isinstance(objective, Preparing):
            return partial(objective.prepared_losses, network, objective.prepare(network, batch))
        return partial(objective.summed_losses, network, batch)


def decide_compiling(
    requested: str, device: torch.device, config: ModelConfig, run_seconds: float, frozen: bool = False
) -> dict[str, Any]:
    """`requested` is the value of --compile. The answer is stored with the run."""
    repaid_after = (_COMPILE_SECONDS + _COMPILE_SECONDS_PER_LAYER * config.layers) / _SHARE_SAVED
    if frozen and requested == "on":
        raise InputError("--freeze trains only the head, so there is nothing for --compile on to speed up.")
    if config.encoder_layers and requested != "off":  # a graph's capacity has no room for a source
        used, reason = False, "an encoder-decoder is not compiled"
    elif requested != "auto":
        used, reason = requested == "on", "asked for"
    elif frozen:
        used, reason = False, "only the head is trained"
    elif device.type != "cuda":
        used, reason = False, "auto compiles on a CUDA GPU only"
    else:
        used = run_seconds >= repaid_after
        reason = f"compiling pays from about {repaid_after / 60:.0f} min, and this run is "
        reason += "longer" if used else "shorter"
    return {"requested": requested, "used": used, "reason": reason}
