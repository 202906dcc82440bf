"""A pretraining from nothing, before its shape and length are known."""

from dataclasses import dataclass
from typing import Any

from lmcli.model.architectures import SIZES, new_config
from lmcli.model.config import ModelConfig
from lmcli.scaling.shapes import Shape
from lmcli.tasks.objectives import OBJECTIVES
from lmcli.training.planning import sizing
from lmcli.training.planning.recipes import Recipe, pretraining_recipe

_PUBLISHED_POSITIONS = 512


def pretraining_config(
    objective: str, shape: dict[str, Any], vocab_size: int, max_length: int, dropout: float = 0.0
) -> ModelConfig:
    """`shape` is as a run stores it: `arch`, `layers`, `width` and `attention_heads`."""
    is_published = shape["arch"] in ("bert", "gpt1") and shape["width"] >= SIZES["base"][1]
    return new_config(
        **shape,
        vocab_size=vocab_size,
        max_length=max(max_length, _PUBLISHED_POSITIONS) if is_published else max_length,
        heads=OBJECTIVES[objective].heads,
        causal=OBJECTIVES[objective].causal,
        dropout=dropout,
    )


@dataclass(frozen=True)
class Draft:
    """What is None is left to the recipe."""

    objective: str
    vocab_size: int
    recipe: str = "fast"
    arch: str | None = None
    batch: int | None = None
    max_length: int | None = None
    mask_rate: float | None = None

    @property
    def layout(self) -> str:
        return self.arch or OBJECTIVES[self.objective].architectures[self.recipe]

    def defaults(self, shape: Shape) -> Recipe:
        return pretraining_recipe(self.recipe, OBJECTIVES[self.objective].causal, shape.width, self.layout, None)

    def config(self, shape: Shape) -> ModelConfig:
        stored = {"arch": self.layout, **shape._asdict(), "attention_heads": shape.heads}
        length = self.max_length or self.defaults(shape).max_length
        return pretraining_config(self.objective, stored, self.vocab_size, length)

    def tokens_per_second(self, shape: Shape, flops: float, device: str, busy_tokens: int = 0) -> float:
        """On a device that multiplies matrices at `flops`, and for which a step would grow to `busy_tokens`."""
        defaults = self.defaults(shape)
        length = self.max_length or defaults.max_length
        batch = self.batch or max(
            defaults.batch, min(busy_tokens // length, defaults.batch * defaults.most_batch_growth)
        )
        per_step, mask_rate = batch * length, self.mask_rate or defaults.mask_rate
        config = self.config(shape)
        candidates = sizing.candidate_count(config) if self.recipe == "fast" and device == "cpu" else None
        return per_step / sizing.step_seconds(config, length, mask_rate, candidates, per_step, flops, device)
