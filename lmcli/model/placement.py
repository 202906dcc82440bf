"""Where a network runs: on which device, among which ranks, and through which attention back end."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from lmcli import events
from lmcli.errors import InputError
from lmcli.kernels.attention.backends import choose_attention
from lmcli.model.network import Network
from lmcli.options.shared import HardwareOptions
from lmcli.runtime.allocator import keep_freed_memory, limit_shape_caches
from lmcli.runtime.device import Hardware, choose_hardware, require_working
from lmcli.runtime.ranks import Ranks


@dataclass(frozen=True)
class Placement:
    hardware: Hardware
    ranks: Ranks
    requested_attention: str

    @classmethod
    def alone(cls, options: HardwareOptions) -> Self:
        hardware = choose_hardware(options.device, options.precision, options.gpus, options.procs)
        require_working(hardware.device)
        return cls(hardware, Ranks(), options.attention)

    def __post_init__(self) -> None:
        if self.hardware.device.type == "cpu":
            keep_freed_memory()
            limit_shape_caches()

    def check_shared(self, *paths: Any) -> None:
        """For inputs that each rank reads for itself: a pipe would give each a different part."""
        if self.ranks.count > 1 and any(str(path) == "-" or Path(path).is_fifo() for path in paths if path):
            raise InputError("several ranks cannot all read stdin or a pipe. Save the data to a file, and name that.")

    def decide(
        self, head_size: int, dropout: bool, earlier: dict[str, Any] | None = None, *, bias: str | None = None
    ) -> dict[str, Any]:
        """The settings that the hardware decides. Those of an `earlier` part of the run stay, if they still fit."""
        hardware = self.hardware
        on_gpu = hardware.device.type == "cuda"
        name = torch.cuda.get_device_name(hardware.device) if on_gpu else hardware.device.type
        facts = {"device": name, "precision": hardware.precision, "requested_attention": self.requested_attention}
        if earlier and facts.items() <= earlier.items():
            return earlier
        choice = choose_attention(
            self.requested_attention, hardware.device, hardware.dtype, head_size, dropout=dropout, bias=bias
        )
        return facts | {"attention": choice.backend, "attention_reason": choice.reason}

    def place(self, network: Network, decided: dict[str, Any] | None = None, moves: bool = True) -> Network:
        """With nothing `decided` by a training run, the network is made ready for inference."""
        if decided is None:
            config = network.config
            decided = self.ranks.from_leader(lambda: self.decide(config.head_size, False, bias=config.position_bias))
            network.compute_dtype = self.hardware.dtype  # cast first, so that the card never holds it all in fp32
            return self.place(network.for_inference(), decided)
        hardware = self.hardware
        events.note(
            f"Running on {hardware} in {hardware.precision}; "
            f"attention: {decided['attention']} ({decided['attention_reason']})."
        )
        return network.place(hardware.device if moves else None, hardware.dtype, decided["attention"])
