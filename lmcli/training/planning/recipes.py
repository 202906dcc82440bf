"""The default settings of each recipe, for a model of a given width."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from lmcli.training.planning.plan import Decay

_MOST_SEGMENT_LR = 3e-3
_LORA_LR_GAIN, _MOST_LORA_LR = 20, 2e-3  # at half of this, decoders fell behind whole fine-tuning in short runs


@dataclass(frozen=True, kw_only=True)
class Recipe:
    batch: int
    lr: float
    optimizer: Literal["adamw", "muon"] = "adamw"
    decay: Decay = "linear"
    late_decay_share: float = 0.4
    warmup_share: float = 0.1
    most_warmup_steps: int = 10_000
    weight_decay: float = 0.01
    momentum: float = 0.95
    beta2: float = 0.999
    epsilon: float = 1e-8
    max_length: int = 512
    dropout: float = 0.1
    mask_rate: float = 0.15
    embedding_lr_scale: float = 1.0
    segment_lr_scale: float = 1.0
    whole_lr_scale: float = 1.0
    most_batch_growth: int = 1  # on GPUs, as long as the run keeps `fewest_steps`
    fewest_steps: int = 2000

    def segment_scale(self, lr: float) -> float:
        """Less than `segment_lr_scale` where that would make the segments drown the tokens."""
        return max(1.0, min(self.segment_lr_scale, _MOST_SEGMENT_LR / (lr * self.whole_lr_scale)))

    def for_lora(self) -> Self:
        """Factors need a higher rate than whole weights, which keep their usual one."""
        lr = max(self.lr, min(_MOST_LORA_LR, _LORA_LR_GAIN * self.lr))
        return replace(self, lr=lr, whole_lr_scale=self.lr / lr)

    def warmup(self, steps: int | None) -> float:
        """A short run scales the warm-up to its length."""
        is_long = steps is not None and steps * self.warmup_share > self.most_warmup_steps
        return self.most_warmup_steps if is_long else self.warmup_share


def _step_shape(width: int, full_batch: int) -> dict[str, int]:
    """The papers' batches belong to their base size; smaller models take smaller steps."""
    if width >= 768:
        return {"batch": full_batch, "max_length": 512}
    return {"batch": 32, "max_length": 256} if width >= 512 else {"batch": 16, "max_length": 128}


def pretraining_recipe(recipe: str, causal: bool, width: int, arch: str, optimizer: str | None) -> Recipe:
    shape = _step_shape(width, 64 if causal else 256)
    batch, max_length = shape["batch"], shape["max_length"]
    if recipe == "paper" and causal:
        return Recipe(batch=batch, max_length=max_length, lr=2.5e-4, decay="cosine", most_warmup_steps=2000)
    if recipe == "paper":
        return Recipe(batch=batch, max_length=max_length, lr=1e-4, epsilon=1e-6)
    post_norm_share = 0.5 if arch in ("bert", "gpt1") else 1.0
    return Recipe(
        batch=batch,
        max_length=max_length,
        optimizer="muon",
        lr=(1e-3 if optimizer == "adamw" else 3e-3) * (256 / width) ** 0.5 * post_norm_share,
        decay="late",
        warmup_share=0.03,
        most_warmup_steps=1000,
        weight_decay=0.1,
        beta2=0.95,
        dropout=0.0,
        mask_rate=0.3,
        most_batch_growth=256,
    )


def tuned_for_cpu(recipe: Recipe, causal: bool) -> Recipe:
    """For Muon after a head start, in a CPU's small steps, of which most tokens appear in few.

    With a short memory Adam takes a rare token's every appearance for a large one, and shakes off its first vector.
    """
    return replace(
        recipe,
        lr=1.4 * recipe.lr,
        embedding_lr_scale=0.5 if causal else 0.15,
        beta2=0.995,
        momentum=0.9,
        late_decay_share=0.8,
    )


def adaptation_rate(width: int) -> float:
    """BERT-base's usual rate at its width; narrower models take, and need, much higher ones."""
    return min(1e-3, 5e-5 * (768 / width) ** 2)


def continuing_recipe(recipe: str, width: int) -> Recipe:
    onward = Recipe(batch=8, max_length=256, lr=adaptation_rate(width), warmup_share=0.05, most_warmup_steps=1000)
    return replace(onward, most_batch_growth=16) if recipe == "fast" else onward
