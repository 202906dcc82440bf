"""Generation against reading everything again, and against transformers token for token."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lmcli.data.packing import TokenSequence, pack
from lmcli.errors import InputError, LmcliError
from lmcli.model.files.folder import load_network, save_network
from lmcli.model.generation import batch
from lmcli.model.generation.batch import Request, generate
from lmcli.model.generation.choosing import choose_tokens, largest
from lmcli.model.generation.decoding import Decoding, declared_search, end_ids
from tests.model.oracle import SPECIAL, their_model
from tests.model.test_transformer import lively_network, sequences

PROMPTS = [np.random.default_rng(seed).integers(7, 61, length) for seed, length in enumerate([3, 9, 1, 6, 9, 2, 5])]


def written(network, prompts, decoding):
    limit = decoding.max_new_tokens
    requests = [Request(prompt, limit, np.random.default_rng(at)) for at, prompt in enumerate(prompts)]
    generate(network, requests, decoding, context=24)
    return [request.tokens for request in requests]


@pytest.fixture(scope="module", params=["t5", "bart", "llama"])
def both(request, tmp_path_factory):
    """With end tokens that come often, so that texts end at many lengths."""
    even = {"num_layers": 3} if request.param == "t5" else {}  # transformers' cache fails on a deeper decoder
    model, folder = their_model(request.param, "lm", **even), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    network = load_network(folder)
    seen = np.concatenate(written(network, PROMPTS, Decoding(12, no_repeat_ngram=1)))
    return network, model, np.argsort(-np.bincount(seen), kind="stable")[[2, 9]].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.7, "min_new_tokens": 4},
        {"no_repeat_ngram_size": 2, "forced_eos_token_id": 6},
        {"num_beams": 3},
        {"num_beams": 2, "length_penalty": 0.0, "no_repeat_ngram_size": 1},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"num_beams": 3, "early_stopping": "never", "repetition_penalty": 1.5},
        {"num_beams": 3, "length_penalty": -1.0, "forced_bos_token_id": 5, "forced_eos_token_id": 6},
    ],
    ids=",".join,
)
@pytest.mark.parametrize("rows", [256, 6])
def test_texts_equal_transformers_however_requests_come_and_go(both, settings, rows, monkeypatch):
    monkeypatch.setitem(batch._LIMITS, "cpu", (rows, 2**30, rows * 2))
    monkeypatch.setattr(batch, "_LEAST_GROWTH", 2)
    network, model, ends = both
    ends, has_encoder = [*ends, 6], model.config.is_encoder_decoder
    settings = {key: value for key, value in settings.items() if has_encoder or key != "forced_bos_token_id"}
    settings |= {"max_new_tokens": 12, "eos_token_id": ends}
    config = replace(network.config, generation=settings)
    ours = written(network, PROMPTS, Decoding(**declared_search(config), end_ids=end_ids(config)))
    model.generation_config.forced_eos_token_id = None
    for prompt, own in zip(PROMPTS, ours, strict=True):
        theirs = model.generate(torch.tensor(prompt)[None], do_sample=False, **settings)[0].tolist()
        theirs = theirs[1 if has_encoder else len(prompt) :]
        assert own == (theirs[:-1] if theirs[-1] in ends else theirs)


def test_a_waiting_request_joins_as_soon_as_one_leaves(monkeypatch):
    monkeypatch.setitem(batch._LIMITS, "cpu", (2, 2**30, 2048))
    network, sizes = lively_network("llama"), []
    network.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0].rows)))
    requests = [Request(np.array([at + 1, 2]), limit) for at, limit in enumerate([2, 9, 3, 2, 4])]
    late = [[], [requests.pop()]]
    generate(network, requests, Decoding(0), 24, lambda: late.pop(0) if late else [])
    assert sizes == [2] * 9 + [1] * 2


def test_the_cache_stays_within_its_budget(monkeypatch):
    network, sizes = lively_network("llama"), []
    monkeypatch.setitem(batch._LIMITS, "cpu", (256, 70_000, 2048))
    network.register_forward_pre_hook(lambda _, given: sizes.append(given[1].entries.nbytes))
    written(network, [np.arange(1, 2 + at % 12) for at in range(30)], Decoding(8))
    assert 35_000 < max(sizes) <= 70_000


def test_the_encoder_and_its_keys_are_computed_once(tmp_path):
    their_model("t5", "lm").save_pretrained(tmp_path)
    network, rows = load_network(tmp_path), []
    projection = network.transformer.blocks[1].cross_attention.key_value
    projection.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    written(network, PROMPTS, Decoding(5, beams=3))
    assert rows == [sum(map(len, PROMPTS))]


def test_every_declared_end_token_counts_and_is_saved(tmp_path):
    model = their_model("llama", "lm", eos_token_id=[6, 9])
    model.generation_config.eos_token_id = [11, 6]
    model.save_pretrained(tmp_path / "theirs")
    network = load_network(tmp_path / "theirs")
    assert end_ids(network.config, 3, None) == (3, 6, 9, 11)
    save_network(network, tmp_path / "ours", SPECIAL)
    assert end_ids(load_network(tmp_path / "ours").config) == (6, 9, 11)


def test_declared_settings_are_checked(messages):
    config = lively_network("llama").config
    with pytest.raises(InputError, match="num_beams must be a whole number"):
        declared_search(replace(config, generation={"num_beams": "four"}))
    declared_search(replace(config, generation={"bad_words_ids": [[3]], "num_beam_groups": 1}))
    assert len(messages) == 1 and "sets bad_words_ids, which" in str(messages[0])


@pytest.mark.parametrize("count", [1, 8])
def test_the_largest_by_blocks_are_the_largest(count):
    scores = torch.randn(5, 10_001, generator=torch.Generator().manual_seed(0))
    scores[0, -1], scores[1, 128:140] = 9, torch.arange(10.0, 22)
    torch.testing.assert_close(largest(scores, count), tuple(scores.topk(count)))
    scores[2, 777] = torch.nan
    assert largest(scores, count)[0][2, 0].isnan()


@pytest.mark.parametrize("arch", ["gpt1", "llama"])
def test_cached_generation_equals_reading_everything_again(arch):
    network, prompts = lively_network(arch), [sequence.ids for sequence in sequences([1, 9, 4])]

    def slowly(prompt, stop):
        ids = prompt
        for _ in range(12):
            token = int(network.lm_logits(network(pack([TokenSequence(ids, np.array([len(ids) - 1]))]))).argmax())
            if token == stop:
                break
            ids = np.append(ids, token)
        return ids[len(prompt) :].tolist()

    for stop in (None, slowly(prompts[1], None)[3]):
        generated = written(network, prompts, Decoding(12, end_ids=(stop,)))
        assert generated == [slowly(prompt, stop) for prompt in prompts]


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_goes_on_past_the_context(beams):
    prompts = [sequence.ids for sequence in sequences([24, 3])]
    generated = written(lively_network("gpt1"), prompts, Decoding(60, beams=beams))
    assert [len(new) for new in generated] == [60, 60]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Decoding(1, 0), [0, 0, 1, 0]),
        (Decoding(1, 1), [0.1, 0.3, 0.4, 0.2]),
        (Decoding(1, 0.5), [1 / 30, 9 / 30, 16 / 30, 4 / 30]),
        (Decoding(1, 1, top_k=2), [0, 3 / 7, 4 / 7, 0]),
        (Decoding(1, 1, top_p=0.75), [0, 3 / 9, 4 / 9, 2 / 9]),
    ],
)
def test_sampling_follows_its_distribution(sampling, expected):
    random, logits = np.random.default_rng(0), np.log([0.1, 0.3, 0.4, 0.2])
    draws = choose_tokens(torch.tensor(logits).expand(4000, -1), sampling, [random] * 4000)
    assert np.bincount(draws, minlength=4) / 4000 == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("top_k", [None, 40])
@pytest.mark.parametrize("top_p", [None, 0.01, 0.9, 1.0])
def test_a_batch_draws_what_sorting_each_row_alone_does(top_k, top_p):
    logits = torch.randn(64, 3000, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 6, 64)[:, None]

    def alone(row, uniform):
        order = np.argsort(-row)[:top_k]
        order = order if top_p else np.sort(order)
        cumulative = np.cumsum(np.exp((row[order] - row.max()) / 0.8))
        kept = cumulative[np.searchsorted(cumulative, (top_p or 1) * cumulative[-1])]
        return order[np.searchsorted(cumulative, uniform * kept, side="right")]

    chosen = choose_tokens(logits, Decoding(1, 0.8, top_k, top_p), list(map(np.random.default_rng, range(64))))
    assert chosen == [
        alone(row, np.random.default_rng(seed).random()) for seed, row in enumerate(logits.double().numpy())
    ]


@pytest.mark.parametrize(
    "sampling", [Decoding(3), Decoding(3, 0.8), Decoding(3, 0.8, 5), Decoding(3, 0.8, None, 0.9), Decoding(3, beams=2)]
)
@pytest.mark.parametrize("name", ["transformer.blocks.1.mlp.out.weight", "transformer.embeddings.tokens.weight"])
def test_a_nan_weight_is_an_error_and_no_text(name, sampling):
    network = lively_network("gpt1")
    network.get_parameter(name).data[-1, 0] = np.nan
    with pytest.raises(LmcliError, match="outputs are NaN"):
        written(network, [np.array([1, 2])], sampling)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, result))
        return result


def test_generation_casts_no_weight_and_reads_a_grouped_cache_in_place():
    network = lively_network("llama", key_value_heads=1).place(torch.device("cpu"), torch.bfloat16, "torch")
    weights = {weight.data_ptr() for weight in network.for_inference().parameters() if weight.dim() == 2}
    with network.autocast(), Operators() as seen:
        written(network, [np.array([1]), np.array([2])], Decoding(4))
    cast = [
        args[0]
        for operator, args, result in seen.calls
        if "to" in operator.__name__.replace("_", ".").split(".") and result.dtype != args[0].dtype
    ]
    assert cast and not weights & {tensor.data_ptr() for tensor in cast}
    attended = [args for operator, args, _ in seen.calls if "scaled_dot_product" in operator.__name__]
    assert {(q.shape[1], k.shape[1]) for q, k, *_ in attended} == {(1, 1)}
    assert len({k.untyped_storage().data_ptr() for _, k, *_ in attended}) == 1
