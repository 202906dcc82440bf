"""The README.md of a trained model."""

import json
from pathlib import Path
from typing import Any

from lmcli.model.config import ModelConfig
from lmcli.store.atomic import write_bytes
from lmcli.store.ownership import CARD_FILE, is_users_own

_POOLING_BLOCK = (
    "One more layer is stored, which only takes the mean of the tokens, so that transformers gives the same scores. "
    "Drop it before you use the model for single tokens there. "
)
_LORA = "It was trained with LoRA of rank {rank} and then merged. `adapter/` has the adapter alone, in peft's format. "


def write_model_card(
    folder: Path, config: ModelConfig, pipeline: str, settings: dict[str, Any], result: dict[str, Any]
) -> None:
    """Settings and scores only: a model folder holds none of the user's text."""
    task, base = settings["task"], settings["model"]
    origin = "random weights" if base is None or settings.get("from_scratch") else f"`{base}`"
    scores = [f"| {name} | {value:.4f} |" for name, value in result["metrics"].items() if value is not None]
    lines = [
        *(
            "---",
            "library_name: transformers",
            f"pipeline_tag: {pipeline}",
            "tags: [lmcli]",
            "---",
        ),
        *("", f"# A {config.family} model for {task}", ""),
        f"{config.layers} layers of width {config.width}, {result['parameters']:,} parameters, for texts of up to "
        f"{settings['context']} tokens. Trained with lmcli from {origin}, for {result['steps']:,} steps "
        f"({result['tokens']:,} tokens). "
        + (_LORA.format(rank=settings["lora"]) if "lora" in settings else "")
        + _POOLING_BLOCK * (config.pooling == "normed_mean")
        + "`lmcli.json` has every setting.",
        *(("", f"Labels: {json.dumps(config.labels, ensure_ascii=False)}") if config.labels else ()),
        *(("", "| held-out metric | value |", "|---|---|", *scores) if scores else ()),
        *("", "```", "lmcli predict texts.txt --model PATH_OF_THIS_FOLDER", "```", ""),
    ]
    if not is_users_own(card := folder / CARD_FILE):
        write_bytes(card, "\n".join(lines).encode(errors="replace"))
