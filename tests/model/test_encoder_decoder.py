"""Two stacks, where the decoder's text is not the encoder's."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lmcli.data.packing import TokenSequence, pack
from lmcli.errors import InputError
from lmcli.model.files.folder import load_network, save_network
from lmcli.model.init.weights import first_layers
from tests.model.oracle import ENCODER_DECODERS, SPECIAL, assert_same_logits, load_theirs, their_model


def ids(length, seed):
    return np.random.default_rng(seed).integers(len(SPECIAL), 61, length)


@pytest.fixture(params=ENCODER_DECODERS)
def both(request, tmp_path):
    model = their_model(request.param, "lm")
    model.save_pretrained(tmp_path)
    return load_network(tmp_path), model


def their_logits(model, sequences):
    each = (
        model(input_ids=torch.tensor(own.source)[None], decoder_input_ids=torch.tensor(own.ids)[None]).logits[0]
        for own in sequences
    )
    return torch.cat([logits[own.rows] for logits, own in zip(each, sequences, strict=True)])


# In the second, both stacks have as many tokens in all, which must not pass for self-attention.
@pytest.mark.parametrize("lengths", [[(9, 4), (1, 7), (24, 1), (3, 20)], [(3, 8), (8, 3)]])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_ragged_batch_has_their_logits_and_gradients(both, lengths, recompute):
    network, model = both
    sequences = [
        TokenSequence(ids(written, at), np.arange(at % 2, written), source=ids(read, at + 50))
        for at, (read, written) in enumerate(lengths)
    ]
    if recompute:
        network = type(network)(network.config.with_dropout(0.0))
        network.load_state_dict(both[0].state_dict())
        network.train().transformer.recompute_activations = True
    ours, theirs = network.lm_logits(network(pack(sequences))), their_logits(model, sequences)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    for logits in (ours, theirs):
        logits.logsumexp(1).sum().backward()
    pairs = [(network.transformer.embeddings.tokens, model.get_input_embeddings())]
    if network.config.position_bias:
        for own, their in zip(network.transformer.stacks, (model.encoder, model.decoder), strict=True):
            pairs.append((own.position_bias, their.block[0].layer[0].SelfAttention.relative_attention_bias))
    for own, their in pairs:
        torch.testing.assert_close(own.weight.grad, their.weight.grad, atol=1e-4, rtol=1e-3)


def test_sequences_with_one_source_share_its_pass(both):
    network, model = both
    first, second = ids(9, 0), ids(5, 1)
    sequences = [
        TokenSequence(ids(n, n), np.array([n - 1]), source=own) for n, own in [(2, first), (4, first), (3, second)]
    ]
    packed = pack(sequences)
    assert len(packed.source.ids) == 14
    torch.testing.assert_close(network.lm_logits(network(packed)), their_logits(model, sequences), atol=1e-4, rtol=0)


def test_t5_reads_more_than_it_was_trained_on(tmp_path):
    model = their_model("t5", "lm")
    model.save_pretrained(tmp_path)
    assert_same_logits(load_network(tmp_path), model, "lm", [(ids(70, 0), np.zeros(70, int))])


@pytest.mark.parametrize("is_called_tied", [False, True])
def test_flan_t5_keeps_its_own_output_layer(is_called_tied, tmp_path):
    model = their_model("t5", "lm", tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    model.save_pretrained(tmp_path / "theirs")
    path = tmp_path / "theirs/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": is_called_tied}))
    network = load_network(tmp_path / "theirs")
    assert_same_logits(network, model, "lm")
    save_network(network, tmp_path / "ours", SPECIAL)
    assert_same_logits(network, load_theirs(tmp_path / "ours", "lm", True)[0], "lm")


def test_a_bart_with_an_output_bias_is_refused(tmp_path):
    their_model("bart", "lm").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {"final_logits_bias": torch.ones(1, 61)}, path)
    with pytest.raises(InputError, match="final_logits_bias is not all zeros"):
        load_network(tmp_path)


def test_an_encoder_deeper_than_its_config_is_refused(both, tmp_path):
    path = tmp_path / "config.json"
    entries = json.loads(path.read_text())
    path.write_text(json.dumps(entries | {key: 1 for key in ("num_layers", "encoder_layers") if key in entries}))
    with pytest.raises(InputError, match="ends the model before that layer"):
        load_network(tmp_path)


@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_t5_runs_in_fp16_where_its_sums_do_not_fit(activation, tmp_path):
    their_model("t5", "lm", feed_forward_proj=activation).save_pretrained(tmp_path)
    network, packed = load_network(tmp_path), pack([TokenSequence(ids(4, 0), np.arange(4), source=ids(9, 1))])
    mlp, sizes = network.transformer.encoder.blocks[1].mlp, []
    mlp.up.weight.data *= 20
    mlp.out.weight.data *= 4000 if activation == "relu" else 200
    mlp.register_forward_hook(lambda _, __, out: sizes.append(float(out.abs().max())))
    exact = network.requires_grad_(False)(packed)
    with network.place(network.device, torch.float16, "torch").for_inference().autocast():
        torch.testing.assert_close(network(packed), exact, atol=0.1, rtol=0)
    assert sizes[0] > torch.finfo(torch.float16).max


def test_a_student_keeps_a_share_of_both_stacks(both):
    student = first_layers(both[0], 1).config
    assert (student.encoder_layers, student.layers) == (1, 1)
