"""LoRA: each projection of the blocks is frozen, and learns an update of low rank instead."""

from collections.abc import Container, Iterator

import torch
from torch import Tensor, nn

from lmcli.kernels.linear import linear
from lmcli.model.files.weights import links
from lmcli.model.layers import Linear
from lmcli.model.network import Network

# An update is multiplied by ALPHA / rank. With ALPHA fixed, the best learning rate hardly depends on the rank.
ALPHA = 32
FACTORS = (".lora_a", ".lora_b")


class LoraLinear(nn.Module):
    """Each stored matrix that the projection joins, such as a query, a key and a value, has factors of its own."""

    def __init__(self, plain: Linear, part_rows: list[int], rank: int, dtype: torch.dtype, generator: torch.Generator):
        super().__init__()
        self.part_rows, self.rank, self.is_merged = part_rows, rank, False
        # The device gets the frozen matrix in the type of its products. Merging starts from this one.
        self.exact_weight = plain.weight.detach().cpu()
        self.weight, self.bias = nn.Parameter(self.exact_weight.to(dtype), requires_grad=False), plain.bias
        first = torch.empty(len(part_rows) * rank, plain.in_features).uniform_(-1, 1, generator=generator)
        self.lora_a = nn.Parameter(first * plain.in_features**-0.5)  # [parts * rank, in]
        self.lora_b = nn.Parameter(torch.zeros(plain.out_features, rank))
        owners = torch.eye(len(part_rows)).repeat_interleave(torch.tensor(part_rows), dim=0)
        self.scales = nn.Buffer(owners[:, :, None] * ALPHA / rank, persistent=False)  # [out, parts, 1]

    def forward(self, input: Tensor, outputs: slice | None = None) -> Tensor:
        columns = slice(None) if outputs is None else outputs
        frozen = linear(input, self.weight[columns], None if self.bias is None else self.bias[columns])
        if self.is_merged:
            return frozen
        # Block diagonal, so that two products serve all the parts.
        second = (self.lora_b[:, None] * self.scales).flatten(1)[columns]
        return frozen.addmm_(linear(input, self.lora_a).to(frozen.dtype), second.T.to(frozen.dtype))

    def factors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part's A [rank, in] and B [out, rank], on the CPU."""
        first, second = self.lora_a.detach().cpu(), self.lora_b.detach().cpu()
        return zip(first.split(self.rank), second.split(self.part_rows), strict=True)

    @torch.no_grad()
    def merge(self) -> None:
        for rows, (first, second) in zip(self.exact_weight.split(self.part_rows), self.factors(), strict=True):
            rows.addmm_(second, first, alpha=ALPHA / self.rank)
        self.weight.copy_(self.exact_weight)
        self.is_merged = True

    def unloaded(self) -> Linear:
        plain = Linear(self.lora_a.shape[1], len(self.lora_b), bias=False, device="meta")
        plain.weight, plain.bias = nn.Parameter(self.exact_weight, requires_grad=False), self.bias
        return plain


def lora_layers(network: Network) -> dict[str, LoraLinear]:
    return {name: module for name, module in network.named_modules() if isinstance(module, LoraLinear)}


def add_lora(network: Network, rank: int, seed: int, dtype: torch.dtype, whole: Container[str] = ()) -> None:
    """Of all that would have been trained, the blocks' projections get factors, and only `whole` still is."""
    generator, trained = torch.Generator().manual_seed(seed), {}
    for link in links(network.config, network.named_parameters()):
        name, _, kind = link.name.rpartition(".")
        is_projection = ".blocks." in name and kind == "weight" and isinstance(network.get_submodule(name), Linear)
        if is_projection and link.parameter.requires_grad:
            trained[name] = [part.shape[1 if link.transposed else 0] for part in link.parts]
        link.parameter.requires_grad_(link.parameter.requires_grad and link.name in whole)
    for name, part_rows in trained.items():
        plain = network.get_submodule(name)
        assert isinstance(plain, Linear)
        network.set_submodule(name, LoraLinear(plain, part_rows, rank, dtype, generator))


def merge_lora(network: Network) -> None:
    """From now on the network computes what its merged weights will. The factors can still be written."""
    for layer in lora_layers(network).values():
        layer.merge()


def unload_lora(network: Network) -> None:
    """Leave an ordinary network to be written. Its merged projections are in fp32 on the CPU."""
    for name, layer in lora_layers(network).items():
        network.set_submodule(name, layer.unloaded())
