import json
import shutil

import pytest
import torch
import transformers

import lmcli
from lmcli.errors import InputError
from lmcli.inference.runner import Runner
from lmcli.model.files.stored import StoredModel
from lmcli.tasks.scoring.score import GapLikelihood
from tests.cli.conftest import on_terminal, terminal  # noqa: F401
from tests.model.oracle import their_model

PAIRS = [("So ba ba", "ba So ba"), ("ba So", "So ba"), ("So ba", "So ba"), ("ba ba So", "So"), ("So", "ba So ba So")]


def write(path, pairs):
    path.write_text("".join(json.dumps({"sentence_good": good, "sentence_bad": bad}) + "\n" for good, bad in pairs))
    return path


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "pairs").mkdir()
    return [write(folder / "order.jsonl", PAIRS[:3]), write(folder / "length.jsonl", PAIRS[3:])]


@pytest.mark.parametrize("kind", ["mlm", "clm"])
def test_a_pair_is_right_when_the_good_sentence_scores_higher(toy, kind, files, tmp_path):
    scorer = lmcli.load(toy[kind], task="score")
    right = [good["log_prob"] > bad["log_prob"] + 1e-4 for good, bad in map(scorer.predict, map(list, PAIRS))]
    errors = tmp_path / "errors.jsonl"
    result = lmcli.evaluate(files[0], files[1:], model=toy[kind], task="minimal-pairs", errors=errors)
    assert 0 < sum(right) < len(right)
    assert result["metrics"] == {"accuracy": pytest.approx(sum(right) / 5)}
    assert result["per_label"] == {
        "order": {"accuracy": pytest.approx(sum(right[:3]) / 3), "support": 3},
        "length": {"accuracy": sum(right[3:]) / 2, "support": 2},
    }
    assert result["protocol"]["ties_counted_wrong"] == 1
    wrong = {(own["text"], own["text_pair"]) for own in map(json.loads, errors.read_text().splitlines())}
    assert wrong == {pair for pair, is_right in zip(PAIRS, right, strict=True) if not is_right}
    assert lmcli.evaluate(files[0].parent, model=toy[kind], task="minimal-pairs")["per_label"] == result["per_label"]


def test_an_encoder_decoder_fills_a_gap_at_each_token(toy, files, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy["mlm"])
    peer = their_model("bart", "lm", vocab_size=len(tokenizer))
    peer.save_pretrained(tmp_path / "bart")
    for file in toy["mlm"].glob("tokenizer*"):
        shutil.copy(file, tmp_path / "bart")
    ids, expected = tokenizer("So ba ba", return_tensors="pt")["input_ids"], []
    for at in range(1, ids.shape[1] - 1):
        logits = peer(ids.index_fill(1, torch.tensor(at), tokenizer.mask_token_id), labels=ids).logits
        expected.append(logits[0, at].log_softmax(0)[ids[0, at]].item())
    model = StoredModel.open(tmp_path / "bart")
    (scores,) = GapLikelihood(model.tokenizer, 24, model.config).token_scores(["So ba ba"], Runner(model.network))
    assert scores[:, 0].tolist() == pytest.approx(expected, abs=1e-4)
    assert lmcli.evaluate(files[0], model=tmp_path / "bart", task="minimal-pairs")["examples"] == 3


def test_the_shell_takes_several_files_for_this_task_alone(toy, files, on_terminal):  # noqa: F811
    assert {"order", "length"} <= set(
        on_terminal("eval", *files, "-m", toy["clm"], "--task", "minimal-pairs").text.split()
    )
    assert "one file or folder at a time" in on_terminal("eval", *files, "-m", toy["clm"], status=2).text


def test_other_columns_are_named_and_a_missing_sentence_is_refused(toy, tmp_path):
    (table := tmp_path / "own.csv").write_text("good,bad\nSo ba,ba So\nSo,ba\n")
    options = {"model": toy["clm"], "task": "minimal-pairs"}
    with pytest.raises(InputError, match="needs the columns sentence_good and sentence_bad"):
        lmcli.evaluate(table, **options)
    assert lmcli.evaluate(table, text_column="good", pair_column="bad", **options)["examples"] == 2
    with pytest.raises(InputError, match="line 2: a pair needs both"):
        lmcli.evaluate(write(tmp_path / "gap.jsonl", [PAIRS[0], ("So", " ")]), **options)


def test_errors_never_replace_a_file_of_pairs(toy, files):
    for given in ([files[0], files[1:]], [files[0].parent]):
        with pytest.raises(InputError):
            lmcli.evaluate(*given, model=toy["clm"], task="minimal-pairs", errors=files[1], overwrite=True)
    assert len(files[1].read_text().splitlines()) == 2 and "sentence_good" in files[1].read_text()
