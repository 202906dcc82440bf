import gc
import json
import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import lmcli
from lmcli import events
from lmcli.data.packing import pack
from lmcli.model.capacity import Size
from lmcli.runtime.ranks import Ranks
from lmcli.training import compiled
from lmcli.training.gradients import Gradients
from lmcli.training.passes import decide_compiling
from tests.kernels.batches import needs_interpreter
from tests.training.short_runs import finetune, logged, pretrain, stopping_at, weights
from tests.training.steps import examples_of, loss_and_gradient, network_for, objective

# The last has no sequence as long as the window, which must not change the graph.
LENGTHS = [[40, 12], [9, 30, 2, 17], [3, 4, 2]]


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """pytest gives this logger a handler, and the compiler then describes every tensor to it."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)


def counting(monkeypatch, backend):
    monkeypatch.setattr(compiled, "BACKEND", counter := CompileCounterWithBackend(backend))
    return counter


@pytest.fixture
def counter(monkeypatch):
    return counting(monkeypatch, "aot_eager")


def compiled_gradients(network, name, sample, capacity=1000):
    gradients = Gradients(network, objective(name), Ranks(), capacity)
    gradients.compile(sample)
    return gradients


def assert_as_eager(gradients, name, steps, **tolerance):
    eager = Gradients(gradients.network, objective(name), Ranks(), 1000)
    for examples in steps:
        found = loss_and_gradient(gradients, examples)
        assert gradients.compile_failure == ""
        torch.testing.assert_close(found, loss_and_gradient(eager, examples), **tolerance)


def stored(folder):
    return json.loads((folder / "lmcli.json").read_text())["settings"]["compile"]


@pytest.mark.parametrize(
    ("name", "arch", "backend", "changes"),
    [
        ("mlm", "modernbert", "torch", {"layers": 2, "windows": (None, 5)}),
        pytest.param("nsp", "bert", "triton", {}, marks=needs_interpreter),
        pytest.param("clm", "llama", "triton", {"layers": 2, "windows": (None, 5)}, marks=needs_interpreter),
    ],
)
def test_forward_and_loss_are_one_graph_that_gives_the_eager_result(counter, name, arch, backend, changes):
    network = network_for(name, arch, **changes)
    network.attention_backend = backend
    steps = [examples_of(name, lengths) for lengths in LENGTHS]
    assert_as_eager(compiled_gradients(network, name, steps[:2]), name, steps)
    assert counter.frame_count == 1
    assert sum("cross_entropy.default" in str(node.target) for node in counter.graphs[0].graph.nodes) == 1


def test_each_capacity_has_one_graph_and_a_larger_batch_runs_eagerly(counter):
    steps = [examples_of("clm", lengths) for lengths in ([30, 30], [40] * 4, [20, 38], [39] * 4, [40] * 9)]
    gradients = compiled_gradients(network_for("clm", "gpt1"), "clm", steps[:4])
    assert gradients.passes.capacities(1000) == [Size(64, 64), Size(192, 192)]
    assert_as_eager(gradients, "clm", steps)
    assert counter.frame_count == gradients.passes.graph_count == 2


def test_dropout_follows_the_seed_and_its_gradient_is_that_of_its_loss(counter):
    network, examples = network_for("nsp", "bert", dropout=0.3), examples_of("nsp", [20, 9])
    with torch.no_grad():
        network.transformer.blocks[0].attention.out.weight *= 30  # so that a wrong attention mask would show
    gradients = compiled_gradients(network, "nsp", [examples])

    def run(seed):
        torch.manual_seed(seed)
        return gradients.compute(examples).item()

    assert run(0) != run(1) == run(1)
    weight, size = network.transformer.blocks[0].attention.qkv.weight, 2e-3
    slope, direction = weight.grad.norm(), weight.grad / weight.grad.norm()
    weight.data += size * direction
    above = run(1)
    weight.data -= 2 * size * direction
    assert (above - run(1)) / (2 * size) == pytest.approx(slope.item(), rel=0.02)
    assert (counter.frame_count, gradients.compile_failure) == (1, "")


def test_running_out_of_memory_stays_compiled_down_to_activation_checkpointing(counter, monkeypatch, messages):
    network, examples = network_for("clm", "gpt1"), examples_of("clm", [40, 40, 40])
    run = compiled.CompiledPasses._run

    def limited(self, capacity, prepared):
        if not network.transformer.recompute_activations:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self, capacity, prepared)

    monkeypatch.setattr(compiled.CompiledPasses, "_run", limited)
    gradients = compiled_gradients(network, "clm", [examples])
    assert_as_eager(gradients, "clm", [examples])
    assert [text.split(": ")[0] for text in messages] == ["Out of memory"] * 2 + ["Out of memory on one sequence"]
    assert (gradients.passes.capacities(gradients.capacity), counter.frame_count) == ([Size(64, 64)], 1)


def test_micro_batches_are_even_and_within_their_size():
    def sizes(lengths, most):
        return [sum(map(len, batch)) for batch in compiled.even_batches(examples_of("clm", lengths), most)]

    assert sizes([10] * 12, 110) == [60, 60]
    assert sizes([30, 10, 10, 10, 5], 40) == [40, 25]
    assert sizes([30, 10], 20) == [30, 10]
    assert sizes([], 20) == []


def test_a_compiled_run_is_named_stored_and_resumed_to_the_same_bits(toy, tmp_path, monkeypatch, messages):
    counter, options = counting(monkeypatch, "eager"), {"compile": "on", "dropout": 0.1}
    pretrain(toy, tmp_path / "whole", **options)
    assert counter.frame_count == 1
    assert any(text.startswith("Step: compiled (asked for)") for text in messages)
    assert stored(tmp_path / "whole") == {"requested": "on", "used": True, "reason": "asked for"}
    with stopping_at(3):
        pretrain(toy, tmp_path / "broken", **options)
    pretrain(toy, tmp_path / "broken", resume=True, **options)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.parametrize(("task", "model", "options"), [("ner", "mlm", {}), ("classify", "clm", {"lm_weight": 0.5})])
def test_finetuning_goes_through_the_compiled_transformer(toy, tmp_path, counter, task, model, options):
    losses = []
    for mode in ("on", "off"):
        finetune(toy, tmp_path / mode, task, model=toy[model], compile=mode, dropout=0.0, steps=4, **options)
        losses.append([entry["loss"] for entry in logged(tmp_path / mode)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert stored(tmp_path / "on")["used"]
    assert counter.frame_count == 1


def test_plans_outlive_a_task_that_forgets_its_inputs(counter):
    class Plain:
        target_counts = staticmethod(lambda examples: [1])

        def summed_losses(self, network, examples):
            halves = [network(pack([example])) for example in examples]
            gc.collect()
            return [torch.cat(halves).exp().sum()]

    network, examples = network_for("mlm", "bert"), examples_of("mlm", [20, 9])
    gradients = Gradients(network, Plain(), Ranks(), 1000)
    wanted = loss_and_gradient(gradients, examples)
    gradients.compile([examples])
    torch.testing.assert_close(loss_and_gradient(gradients, examples), wanted, rtol=1e-4, atol=1e-3)
    assert (counter.frame_count, gradients.compile_failure, network.compiled_forward) == (1, "", None)


def test_a_failure_to_compile_falls_back_and_says_why(toy, tmp_path, monkeypatch, messages):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(compiled, "BACKEND", broken)
    for mode in ("on", "off"):
        pretrain(toy, tmp_path / mode, compile=mode)
    assert messages.count("Compiling failed, so the step runs eagerly: RuntimeError: no C++ compiler") == 1
    reason = "compiling failed: RuntimeError: no C++ compiler"
    assert stored(tmp_path / "on") == {"requested": "on", "used": False, "reason": reason}
    assert weights(tmp_path / "on") == weights(tmp_path / "off")


def test_the_leader_learns_why_another_rank_could_not_compile(messages):
    class Two(Ranks):
        def gather(self, payload):
            return [payload, b"OSError: disk full"]

    gradients = compiled_gradients(network_for("clm", "gpt1"), "clm", [])
    gradients.ranks = Two()
    gradients.share_compile_failure()
    assert messages == ["Compiling failed, so the step runs eagerly: on rank 1, OSError: disk full"]
    assert not gradients.is_compiled


def test_compiling_counts_neither_in_the_time_nor_in_the_rate(toy, tmp_path, monkeypatch):
    clock, progress = [0.0], []

    def monotonic():
        clock[0] += 0.01
        return clock[0]

    def slow(graph, inputs):
        clock[0] += 500
        return graph

    monkeypatch.setattr(compiled, "BACKEND", slow)
    monkeypatch.setattr("lmcli.training.loop.time", type("Clock", (), {"monotonic": staticmethod(monotonic)}))
    with events.listening(lambda event: getattr(event, "activity", "") == "Training" and progress.append(event)):
        result = pretrain(toy, tmp_path / "run", "clm", compile="on", steps=None, time=0.5)
    assert clock[0] > 500
    assert result["steps"] > 4
    assert result["seconds"] < 1
    assert min(event.figures["tokens/s"] for event in progress[1:]) > 1000


@pytest.mark.parametrize(
    ("requested", "device", "seconds", "used"),
    [
        ("auto", "cuda", 3600, True),
        ("auto", "cuda", 60, False),
        ("auto", "cpu", 1e6, False),
        ("auto", "mps", 1e6, False),
        ("on", "cpu", 1, True),
        ("off", "cuda", 1e6, False),
    ],
)
def test_auto_compiles_a_long_run_on_a_gpu(requested, device, seconds, used):
    config = network_for("clm", "gpt1").config
    assert decide_compiling(requested, torch.device(device), config, seconds)["used"] is used


def test_a_frozen_transformer_is_not_compiled():
    arguments = torch.device("cuda"), network_for("clm", "gpt1").config, 1e6
    assert not decide_compiling("auto", *arguments, frozen=True)["used"]
    with pytest.raises(lmcli.InputError, match="--freeze trains only the head"):
        decide_compiling("on", *arguments, frozen=True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arch"), [("nsp", "bert"), ("clm", "llama")])
def test_inductor_gives_the_eager_result(monkeypatch, name, arch):
    counter, steps = counting(monkeypatch, "inductor"), [examples_of(name, lengths) for lengths in LENGTHS]
    gradients = compiled_gradients(network_for(name, arch, layers=2), name, steps[:2])
    assert_as_eager(gradients, name, steps, rtol=1e-4, atol=1e-5)
    assert counter.frame_count == 1
