"""Greedy completions from GPT-2, with the model loaded beforehand on both sides."""

from functools import partial

import torch

from lmcli.data.records import Record
from lmcli.inference.runner import Runner
from lmcli.model.files.stored import StoredModel
from lmcli.runtime.allocator import keep_freed_memory
from lmcli.tasks.generating.completion import Completion
from tests.benchmarks.harness import OWN, quiet_transformers, show, take_turns

MODEL, NEW_TOKENS = "openai-community/gpt2", 50
OPENINGS = ["The river", "When the old bridge was opened, the town", "In 1911 the", "Nobody knew why the north road"]
ENDINGS = [" was", " had been", " became, in the course of that winter,", " and the people near it were"]
PROMPTS = [opening + ending for opening in OPENINGS for ending in ENDINGS]


def peer_run(prompts):
    transformers = quiet_transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa")

    @torch.inference_mode()
    def turn():
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        return tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    return turn


def own_run(prompts):
    keep_freed_memory()  # as every stage does
    source = StoredModel.open(MODEL, None)
    runner = Runner(source.network)
    task = Completion.with_defaults(source.tokenizer, source.context, source.config, NEW_TOKENS)
    records = [Record({}, "prompts", line, prompt) for line, prompt in enumerate(prompts, 1)]
    return lambda: [answer["completion"] for answer in task.predict(records, runner)]


def run(folder, options):
    for prompts in (PROMPTS[5:6], PROMPTS):
        contestants = {"generate": partial(peer_run, prompts), OWN: partial(own_run, prompts)}
        results = take_turns(contestants, options.repeats or 5, warm_ups=1)
        same = sum(peer == own for peer, own in zip(*(result.output for result in results.values()), strict=True))
        show(f"{NEW_TOKENS} new tokens from {MODEL}, prompts: {len(prompts)}, same text: {same}", results)
