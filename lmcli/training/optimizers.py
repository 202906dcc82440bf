"""The optimizers of one network, stepped as one, with their state as named tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lmcli.errors import LmcliError
from lmcli.model.lora import FACTORS
from lmcli.model.network import Network
from lmcli.training.muon import Muon, multiplies_in_bf16
from lmcli.training.parallel.weights import Weights
from lmcli.training.planning.plan import TrainingPlan

_HIDDEN = ("transformer.blocks.", "transformer.encoder.blocks.", "transform.", "pooler.")
_CLASSIFIERS = ("nsp.", "classifier.")
# Adam moves all of a classifier's weights the same way at once, and at Muon's rates that swings its logits.
_CLASSIFIER_LR_SCALE = 0.2
_LEAST_LOSS_SCALE = 2**-14


class Optimizers:
    def __init__(self, network: Network, plan: TrainingPlan, weights: Weights | None = None):
        self.weights = weights or Weights(network)
        self.parameters = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.clip_norm = plan.clip_norm
        hidden, factors, outputs, tokens, segments, matrices, vectors = [], [], [], [], [], [], []
        has_factors = any(name.endswith(FACTORS) for name in self.parameters)
        for name, parameter in self.parameters.items():
            if parameter.dim() == 1:
                vectors.append(parameter)
            elif plan.optimizer == "muon" and (name.endswith(FACTORS) if has_factors else name.startswith(_HIDDEN)):
                hidden.append(parameter)
            elif name.endswith(FACTORS):
                factors.append(parameter)
            elif plan.optimizer == "muon" and name.startswith(_CLASSIFIERS):
                outputs.append(parameter)
            elif name.startswith("transformer.embeddings.tokens."):
                tokens.append(parameter)
            elif name.startswith("transformer.embeddings.segments."):
                segments.append(parameter)
            else:
                matrices.append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": plan.weight_decay},
            {"params": outputs, "weight_decay": plan.weight_decay, "lr_scale": _CLASSIFIER_LR_SCALE},
            {"params": tokens, "weight_decay": plan.weight_decay, "lr_scale": plan.embedding_lr_scale},
            {"params": segments, "weight_decay": plan.weight_decay, "lr_scale": plan.segment_lr_scale},
            {"params": vectors, "weight_decay": 0.0},  # norms and biases
        ]
        for group in groups:
            group["lr_scale"] = group.get("lr_scale", 1) * plan.whole_lr_scale
        groups += [{"params": factors, "weight_decay": plan.weight_decay}] if factors else []
        self.members: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, plan.lr, (0.9, plan.beta2), plan.epsilon, fused=True)
        ]
        if hidden:
            in_bf16 = multiplies_in_bf16(network.device, network.compute_dtype)
            self.members.append(Muon(hidden, plan.lr, plan.weight_decay, self.weights, in_bf16, plan.momentum))
        self.scaler = torch.amp.GradScaler(network.device.type, enabled=network.compute_dtype == torch.float16)

    def step(self, lr: float) -> None:
        for optimizer in self.members:
            self.scaler.unscale_(optimizer)
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1)
        # If fp16 overflowed anywhere, the norm is not finite, and clipping spoils every gradient.
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.clip_norm)
        if not self.scaler.is_enabled() or self.weights.whole(norm).isfinite():
            for optimizer in self.members:
                optimizer.step()
        self.scaler.update()
        if self.scaler.get_scale() < _LEAST_LOSS_SCALE:
            raise LmcliError(
                "the gradients overflow in fp16 at every loss scale. Use --precision fp32, or a lower --lr."
            )

    def state_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Whole, and named `parameter/entry`, so that they do not depend on how parameters are grouped or held."""
        return (
            (f"{name}/{entry}", self.weights.whole(tensor))
            for name, parameter in self.parameters.items()
            for optimizer in self.members
            for entry, tensor in optimizer.state.get(parameter, {}).items()
        )

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        owners = {
            parameter: optimizer
            for optimizer in self.members
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for key, tensor in tensors.items():
            name, entry = key.split("/")
            parameter = self.parameters[name]
            owners[parameter].state[parameter][entry] = self.weights.held_like(tensor, parameter).to(
                parameter.device, copy=True
            )
