"""Several ranks, with whole weights or sharded ones, train as one rank does."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import lmcli
from lmcli.runtime.ranks import Ranks
from lmcli.training import compiled
from lmcli.training.gradients import Gradients
from lmcli.training.loop import TrainingLoop
from lmcli.training.parallel.weights import ReplicatedWeights
from tests.training.ranks import on_ranks
from tests.training.short_runs import finetune, logged, pretrain, weights
from tests.training.steps import examples_of, loss_and_gradient, network_for, objective

RANKS = 3  # which divides neither the batch nor any matrix
LONG = {"objective": "clm", "steps": 50, "batch": 7, "layers": 2, "micro_batch_tokens": 64, "device": "cpu"}
# A batch of two leaves a rank with no work.
TUNED = {"steps": 6, "batch": 2, "eval_every": 2, "dropout": 0.0, "save_every": 3, "keep_checkpoints": 2}
SAVING = {"save_every": 45, "keep_checkpoints": 1}


def losses(folder):
    return [entry["loss"] for entry in logged(folder)]


def unfinished(run, copy):
    """As if it had been killed after its checkpoints."""
    manifest = json.loads((shutil.copytree(run, copy) / "lmcli.json").read_text())
    (copy / "lmcli.json").write_text(json.dumps(manifest | {"finished": False}))
    (copy / "model.safetensors").unlink()


def train_both_ways(folder, toy):
    """Returns, for each way, the bytes that this rank holds of the weights and of their state."""
    held, run = {}, TrainingLoop.run

    def counting(loop, stop):
        outcome, own = run(loop, stop), list(loop.network.parameters())
        state = [
            entry for member in loop.optimizers.members for each in member.state.values() for entry in each.values()
        ]
        counts = [
            sum(loop.weights.own_part(tensor).untyped_storage().nbytes() for tensor in kind) for kind in (own, state)
        ]
        held.setdefault(way, counts)
        return outcome

    TrainingLoop.run = counting
    for way in ("whole", "sharded"):
        pretrain(toy, folder / way, shard=way == "sharded", **LONG, **SAVING)
        pretrain(toy, folder / f"one-then-{way}", shard=way == "sharded", resume=True, **LONG)
        pretrain(toy, folder / f"{way}-broken", shard=way == "sharded", stop_after=1e-6, **LONG | {"steps": 4})
        for name in ("broken", "unbroken"):
            pretrain(toy, folder / f"{way}-{name}", shard=way == "sharded", resume=True, **LONG | {"steps": 4})
        finetune(toy, folder / f"{way}-tuned", shard=way == "sharded", device="cpu", **TUNED)
    return held


@pytest.fixture(scope="module")
def runs(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    pretrain(toy, folder / "one", **LONG, **SAVING)
    finetune(toy, folder / "one-tuned", device="cpu", **TUNED)
    for way in ("whole", "sharded"):
        unfinished(folder / "one", folder / f"one-then-{way}")
    return folder, on_ranks(RANKS, folder, train_both_ways, toy)


def test_three_ranks_train_resume_and_shrink(runs, toy, subtests):
    """One test, so that one worker starts the ranks."""
    folder, held = runs
    for way in ("whole", "sharded"):
        with subtests.test("fifty steps have one rank's losses", way=way):
            assert len(losses(folder / way)) == 50
            assert losses(folder / way) == pytest.approx(losses(folder / "one"), abs=1e-4)
        with subtests.test("a resumed run has the bits of an unbroken one", way=way):
            assert weights(folder / f"{way}-broken") == weights(folder / f"{way}-unbroken")
        with subtests.test("a checkpoint moves between any ranks", way=way):
            unfinished(folder / way, folder / f"{way}-then-one")
            pretrain(toy, folder / f"{way}-then-one", resume=True, **LONG)
            for name in (f"{way}-then-one", f"one-then-{way}"):
                assert losses(folder / name) == pytest.approx(losses(folder / "one"), abs=1e-4)
        with subtests.test("fine-tuning saves and keeps the same weights", way=way):
            for name in ("model.safetensors", "checkpoints/step-000003/training.safetensors"):
                found, wanted = (load_file(folder / f"{run}-tuned" / name) for run in (way, "one"))
                torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-3)
    for own in held:
        (whole_weights, whole_state), (own_weights, own_state) = own["whole"], own["sharded"]
        assert own_weights < 1.05 * whole_weights / RANKS
        assert own_state < 1.05 * whole_state / RANKS


class Twins(Ranks):
    """Two ranks that have the same work. It notes what happens, in order."""

    def __init__(self):
        super().__init__(0, 2)
        self.calls = []

    def total(self, counts):
        return [2 * count for count in counts]

    def maximum(self, values):
        self.calls.append("hosts meet")

    def start_sum(self, tensor):
        self.calls.append(len(tensor))
        tensor *= 2
        return lambda: None

    def concatenated(self, own):
        return torch.cat([own, -own])


def with_hook_under_the_blocks(network, hook):
    def watch(module, arguments, output):
        output.register_hook(hook)

    network.transformer.embeddings.register_forward_hook(watch)
    return network


@pytest.mark.parametrize("is_compiled", [False, True])
def test_buckets_leave_during_the_last_backward_pass_alone(is_compiled, monkeypatch):
    monkeypatch.setattr(compiled, "BACKEND", "eager")
    ranks, examples = Twins(), examples_of("clm", [30, 30])
    network = with_hook_under_the_blocks(network_for("clm", "gpt1", layers=3), lambda _: ranks.calls.append("bottom"))
    gradients = Gradients(network, objective("clm"), ranks, 40)
    if is_compiled:
        gradients.compile([examples])
    found = loss_and_gradient(gradients, examples)
    assert ranks.calls[:2] == ["bottom", "hosts meet"]
    assert ranks.calls.index("bottom", 1) > 4
    assert gradients.is_compiled == is_compiled
    alone = Gradients(network_for("clm", "gpt1", layers=3), objective("clm"), Ranks(), 1000)
    torch.testing.assert_close(found, loss_and_gradient(alone, examples))


def test_an_idle_rank_sends_the_same_buckets_once_the_hosts_have_met():
    calls = []
    for examples in (examples_of("clm", [30]), []):
        Gradients(network_for("clm", "gpt1", layers=3), objective("clm"), ranks := Twins(), 100).compute(examples)
        calls.append(ranks.calls)
    assert calls[0] == calls[1]
    assert calls[0][0] == "hosts meet"


def test_running_out_of_memory_after_a_bucket_has_left_sends_nothing_twice(messages):
    ranks, examples = Twins(), examples_of("clm", [30, 30])

    def fail_once(_):
        if not messages:
            assert len(ranks.calls) > 2
            raise torch.OutOfMemoryError("CUDA out of memory")

    network = with_hook_under_the_blocks(network_for("clm", "gpt1", layers=3), fail_once)
    found = loss_and_gradient(Gradients(network, objective("clm"), ranks, 100), examples)
    assert messages == ["Out of memory: going on with micro-batches of 30 tokens."]
    assert sum(ranks.calls[1:]) == network.parameter_count + 1
    alone = Gradients(network_for("clm", "gpt1", layers=3), objective("clm"), Ranks(), 1000)
    torch.testing.assert_close(found, loss_and_gradient(alone, examples))


def test_a_rank_works_on_its_share_of_the_matrices():
    seen = []

    def note(stack):
        seen.append(stack[:, 0, 0].tolist())
        return stack

    matrices = [torch.full((2, 3), float(number)) for number in range(1, 6)]
    joined = ReplicatedWeights(network_for("clm", "gpt1"), Twins()).map_matrices(note, matrices)
    assert seen == [[1, 2, 3]]
    assert [matrix[0, 0] for matrix in joined] == [1, 2, 3, -1, -2]


def test_shard_on_one_rank_says_so_and_refuses_what_it_cannot_split(toy, tmp_path, messages):
    pretrain(toy, tmp_path / "run", shard=True, steps=1)
    assert any(text.startswith("--shard has only one rank") for text in messages)
    for options in ({"freeze": True}, {"head": "bilstm"}):
        with pytest.raises(lmcli.InputError, match="--shard works with neither"):
            finetune(toy, tmp_path / "other", shard=True, **options)
