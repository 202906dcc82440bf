"""Real checkpoints against transformers. `-k MiniLM` selects a quick set; `-s` shows the differences."""

import pytest
import torch
import transformers

import lmcli
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.files.folder import load_network, locate_model, save_network
from tests.model.oracle import auto_class, our_logits, their_logits

pytestmark = pytest.mark.hub

HEADS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("pooler",),
    "google-bert/bert-base-cased": ("lm", "nsp"),
    "google-bert/bert-base-multilingual-cased": ("lm", "nsp"),
    "dslim/bert-base-NER": ("token", "pooler"),
    "distilbert/distilbert-base-uncased": ("lm",),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("sequence",),
    "distilbert/distilbert-base-cased-distilled-squad": ("span",),
    "FacebookAI/roberta-base": ("lm",),
    "FacebookAI/xlm-roberta-base": ("lm",),
    "answerdotai/ModernBERT-base": ("lm",),
    "sentence-transformers/all-mpnet-base-v2": (),
    "albert/albert-base-v2": ("lm", "pooler"),
    "openai-community/openai-gpt": ("lm",),
    "openai-community/gpt2": ("lm",),
    "distilbert/distilgpt2": ("lm",),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("lm",),
    "google-t5/t5-small": ("lm",),
    "google/flan-t5-small": ("lm",),
    "facebook/bart-large-cnn": ("lm",),
    "facebook/bart-large-mnli": ("sequence",),
}
LONG_TEXT = (
    "The ferry to Skye leaves Mallaig at nine, and on a clear morning you can see the hills from the pier. "
    "Margaret Okafor, who has run the ticket office since 1998, says that winter is her favourite season: "
    "the visitors are gone, the café closes early, and the crew have time to talk. Last year a storm kept "
    "the boat in harbour for eleven days, so the island's post went by helicopter and the school ran out of "
    "milk. Nobody complained much. The council has promised a second vessel, to be built in Glasgow, but "
    "few people here expect to see it before the old one is retired. Until then they watch the forecast, "
    "keep their cupboards full, and tell anyone who asks that they would not live anywhere else."
)
TEXTS = [(LONG_TEXT,), ("Hi",), ("Where does the ferry leave from?", "It leaves from Mallaig.")]


def assert_equal_up_to_rounding(network, published, head, batch, expected):
    """Where logits are large, fp32 rounding alone passes 1e-4; float64 then tells rounding from a mistake."""
    ours = our_logits(network, head, batch)
    difference = (ours - expected).abs().max()
    print(f"\n{published.config.model_type} {head}: {difference:.1e} in fp32")
    if difference <= 1e-4:
        return
    exact = their_logits(published.double(), head, batch)
    exact_difference = (our_logits(network.double(), head, batch) - exact).abs().max()
    network.float()
    their_rounding = (expected - exact).abs().max()
    print(f"{exact_difference:.1e} in float64; transformers' own rounding is {their_rounding:.1e}")
    assert exact_difference <= 1e-4
    assert (ours - exact).abs().max() <= 5 * their_rounding


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("large" in name)) for name in HEADS])
def test_published_model_comes_in_and_goes_back_out(name, tmp_path, messages):
    try:
        folder = locate_model(name)
    except InputError as error:
        if "the hub has no such" not in str(error):
            raise
        pytest.skip(f"the hub refuses {name}")
    network, tokenizer = load_network(folder), Tokenizer.load(folder)
    config = network.config
    assert config.heads == HEADS[name]
    assert not [message for message in messages if "cached copy" not in message]
    batch = [tokenizer.wrap(*tokenizer.encode_ids(list(texts))) for texts in TEXTS]
    assert len(batch[0][0]) > 129  # beyond ModernBERT's window, from every position

    save_network(network, tmp_path, tokenizer.special)
    tokenizer.save(tmp_path, max_length=config.max_length)
    assert load_network(tmp_path).config == config
    saved_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [saved_tokenizer(*texts)["input_ids"] for texts in TEXTS] == [ids.tolist() for ids, _ in batch]

    if config.encoder_layers and config.classifier:  # transformers wants as many end tokens in each row of a batch
        batch = batch[:2]
    for head in config.heads or (None,):
        their_class = auto_class(head, config.causal, config.family)
        published = their_class.from_pretrained(folder, dtype=torch.float32)
        expected = their_logits(published, head, batch)
        saved = their_logits(their_class.from_pretrained(tmp_path), head, batch)
        torch.testing.assert_close(saved, expected, atol=1e-4, rtol=0)
        assert_equal_up_to_rounding(network, published, head, batch, expected)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders, and these come to gigabytes


def test_mpnet_gives_the_vectors_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-mpnet-base-v2", [*(own[0] for own in TEXTS), LONG_TEXT * 3]
    answers = lmcli.load(name, task="embed", pooling="model").predict(texts)
    ours = torch.tensor([answer["embedding"] for answer in answers])
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    print(f"\nmpnet vectors: {(ours - expected).abs().max():.1e}")
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
