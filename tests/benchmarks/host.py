"""What the host does for each step, record or token, which a GPU would wait for. The transformer is stubbed out."""

import io
import lzma
import re
import statistics
import time
from contextlib import redirect_stdout
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

import lmcli
from lmcli.cli.main import main
from lmcli.data.corpora.corpus import CorpusOptions
from lmcli.data.order import Order
from lmcli.data.packing import TokenSequence, pack
from lmcli.data.shards import open_shards
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.files.stored import StoredModel
from lmcli.model.generation.choosing import choose_tokens
from lmcli.model.generation.decoding import Decoding
from lmcli.model.network import Network
from lmcli.tasks.pretraining.common.masking import MaskSettings
from lmcli.tasks.registry import task_named
from tests.benchmarks.harness import data_path

RANKS, BATCH, LENGTH, RECORDS = 4, 256, 512, 100_000
TAGGER, EMBEDDER = "dslim/bert-base-NER", "sentence-transformers/all-MiniLM-L6-v2"


def _median_seconds(work, turns):
    seconds = []
    for turn in range(turns):
        start = time.perf_counter()
        work(turn)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def masks(folder, options):
    corpus = data_path("wikitext-103-head/wiki.train.tokens")
    tokenizer = Tokenizer.load(lmcli.tokenize_train(corpus, vocab=30_000)["path"]).with_template("bert")
    stream = open_shards([corpus], tokenizer, CorpusOptions(), folder, sentences=True).stream()
    counts = stream.unigram_counts(tokenizer.vocab_size)

    def share(task, order, step):
        return [task.examples(stream, 0, *window) for window in order.across_epochs(step, 0, RANKS)]

    print(f"\nOne of {RANKS} ranks makes its share of a step of {BATCH} x {LENGTH} tokens")
    for objective, whole_word in (("mlm", False), ("mlm", True), ("nsp", False), ("nsp", True), ("clm", False)):
        task = task_named(objective, "eval").of(tokenizer, LENGTH, MaskSettings(counts, 0.3, whole_word))
        seconds = _median_seconds(partial(share, task, Order(task.window_count(stream), BATCH, 0)), 30)
        print(f"  {objective + ' --whole-word' * whole_word:<34}{seconds * 1000:8.1f} ms")


def _sentences(folder):
    """Real sentences, none of them repeated, so that new words keep coming."""
    novels = (lzma.decompress(path.read_bytes()).decode() for path in sorted(data_path("english-novels").glob("*.xz")))
    sentences = (text for novel in novels for text in re.split(r"(?<=[a-z]{3}[.?!]) ", " ".join(novel.split()))[:5000])
    texts = list(dict.fromkeys(sentences))
    (path := folder / "sentences.txt").write_text("\n".join(texts[:RECORDS]))
    return path


def _replayed(model, path, task):
    """A stand-in for the forward pass that gives each token the state that it last had in the real one."""
    states, forward = {}, Network.forward

    def recorded(network, packed, *rest):
        hidden = forward(network, packed, *rest)
        table = states.setdefault("by id", hidden.new_zeros(network.config.vocab_size, network.config.width))
        table[packed.ids[packed.rows]] = hidden
        return hidden

    with patch.object(Network, "forward", recorded):
        list(lmcli.predict(text=path.read_text().splitlines()[:1700], model=model, task=task, device="cpu"))
    return lambda network, packed: states["by id"].index_select(0, torch.from_numpy(packed.ids[packed.rows]))


def predictions(folder, options):
    path = _sentences(folder)
    print(f"\n`lmcli predict -o` on {RECORDS:,} sentences in one process, with no transformer; loading is included")
    for task, model, out in (
        ("ner", TAGGER, "jsonl"),
        ("embed", EMBEDDER, "safetensors"),
        ("embed", EMBEDDER, "jsonl"),
    ):
        words = ["predict", path, "-m", model, "--task", task, "--device", "cpu", "-q", "-o", folder / f"out.{out}"]

        def answer(turn, words=words):
            with patch("sys.argv", ["lmcli", *map(str, words), "--overwrite"]), pytest.raises(SystemExit, match="0"):
                main()

        with (
            patch.object(Network, "forward", _replayed(model, path, task)),
            redirect_stdout(io.TextIOWrapper(io.BytesIO())),
        ):
            seconds = _median_seconds(answer, options.repeats or 3)
        print(f"  {f'{task} to {out}':<34}{RECORDS / seconds:8,.0f} records/s")


def sampling(folder, options):
    source = StoredModel.open("openai-community/gpt2", None)
    network = source.network.eval()
    ids = np.array(source.tokenizer.encode_ids([data_path("wikitext-2-raw/wiki.test.raw").read_text()[:2000]])[0][:256])
    with torch.inference_mode():
        logits = network.lm_logits(network(pack([TokenSequence(ids, np.arange(len(ids)))])))
        randoms = [np.random.default_rng(0)] * len(logits)
        print(f"\nChoosing a token for each of {len(logits)} rows of GPT-2's logits, with the CPU as the device")
        for name, settings in {
            "greedy": (0,),
            "temperature": (0.8,),
            "top-k": (0.8, 40),
            "top-p": (0.8, None, 0.9),
        }.items():
            seconds = _median_seconds(lambda _, own=settings: choose_tokens(logits, Decoding(1, *own), randoms), 5)
            print(f"  {name:<34}{seconds * 1000 / len(logits):8.2f} ms a row")
