import os
import resource
import signal
from contextlib import ExitStack, contextmanager

import pytest

import lmcli
from lmcli.training.log import MetricsLog
from tests.training.short_runs import after_each_step, finetune, logged, names_in, pretrain, stopping_at, weights


@pytest.fixture
def whole(toy, tmp_path):
    pretrain(toy, tmp_path / "whole")
    return tmp_path / "whole"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def assert_same_result(run, whole):
    assert weights(run) == weights(whole)
    assert logged(run) == logged(whole)
    assert names_in(run) == names_in(whole)


@contextmanager
def files_limited_to(size):
    """The kernel cuts a write short at this size and then refuses it, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def disk_full_after(last_step, room):
    with (
        ExitStack() as stack,
        after_each_step(lambda step: step == last_step + 1 and stack.enter_context(files_limited_to(room))),
    ):
        yield


def test_kept_checkpoints_serve_as_models(toy, run, tmp_path):
    pretrain(toy, run, save_every=1, keep_checkpoints=3)
    assert names_in(run / "checkpoints") == ["step-000003", "step-000004", "step-000005"]
    checkpoint = run / "checkpoints" / "step-000004"
    assert len({path.stat().st_mode for path in checkpoint.iterdir()}) == 1
    assert finetune(toy, tmp_path / "tuned", model=checkpoint)["kind"] == "model"
    (filled,) = lmcli.predict(model=checkpoint, text=["So ba [MASK]"])
    assert filled["prediction"]["masks"][0]

    pretrain(toy, tmp_path / "watched", eval_every=4, save_every=4, keep_checkpoints=1)
    scored = lmcli.evaluate(model=tmp_path / "watched" / "checkpoints" / "step-000004")
    assert scored["metrics"]["loss"] == pytest.approx(logged(tmp_path / "watched")[3]["dev"]["loss"])

    pretrain(toy, run, resume=True)
    assert len(names_in(run / "checkpoints")) == 3


def test_checkpoints_come_by_time_and_two_are_kept_while_running(toy, run):
    with stopping_at(5):
        pretrain(toy, run, save_interval=1e-6)
    assert names_in(run / "checkpoints") == ["step-000004", "step-000005"]


@pytest.mark.parametrize("name", ["model.safetensors", "training.safetensors", "lmcli.json"])
def test_a_truncated_newest_checkpoint_gives_way_to_the_one_before(toy, run, whole, messages, name):
    with stopping_at(4):
        pretrain(toy, run, save_every=2)
    os.truncate(run / "checkpoints" / "step-000004" / name, 500)
    pretrain(toy, run, resume=True)
    assert any("step-000004 is damaged" in text and "falling back" in text for text in messages)
    assert f"Resuming from {run / 'checkpoints' / 'step-000002'}." in messages
    assert_same_result(run, whole)


def test_with_every_checkpoint_damaged_the_run_starts_again(toy, run, whole, messages):
    with stopping_at(4):
        pretrain(toy, run, save_every=2)
    (run / "checkpoints" / "step-000002" / "config.json").unlink()
    with (run / "checkpoints" / "step-000004" / "training.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\xff" * 4)
    pretrain(toy, run, resume=True, save_every=2)
    assert sum("is damaged" in text for text in messages) == 2
    assert_same_result(run, whole)


def test_what_a_kill_leaves_behind_is_cleared(toy, run, whole, messages):
    with stopping_at(2):
        pretrain(toy, run)
    # In a container, the next run has the same process id.
    (run / "checkpoints" / f".step-000003.{os.getpid()}.partial").mkdir()
    (run / ".model.safetensors.7.partial").touch()
    (run / ".tmpAb12Cd").touch()
    with stopping_at(4):
        pretrain(toy, run, resume=True, save_every=3)
    assert names_in(run / "checkpoints") == ["step-000003", "step-000004"]
    pretrain(toy, run, resume=True)
    assert_same_result(run, whole)


@pytest.mark.parametrize("failing", ["the weights", "the optimizer's state"])
def test_a_full_disk_keeps_the_checkpoint_before(toy, run, tmp_path, messages, failing):
    options = {"optimizer": "adamw", "save_every": 2}
    pretrain(toy, tmp_path / "whole", **options)
    model_size = len(weights(tmp_path / "whole"))
    with (
        pytest.raises(lmcli.LmcliError, match=r"at step 5, but not saved: .*step-000005: cannot be .*resume=True"),
        disk_full_after(2, model_size + (-1 if failing == "the weights" else 1)),
        after_each_step(lambda step: step == 4 and os.kill(os.getpid(), signal.SIGTERM)),
    ):
        pretrain(toy, run, **options)
    assert any(text.startswith("No checkpoint at step 4, but training goes on") for text in messages)
    assert names_in(run / "checkpoints") == ["step-000002"]
    pretrain(toy, run, resume=True, **options)
    assert_same_result(run, tmp_path / "whole")


def test_a_full_disk_at_the_final_write_says_how_to_go_on(toy, run, whole):
    with (
        pytest.raises(lmcli.LmcliError, match=r"model\.safetensors: cannot be written.*resume=True"),
        disk_full_after(4, len(weights(whole)) - 1),
    ):
        pretrain(toy, run, save_every=2)
    assert names_in(run / "checkpoints") == ["step-000004"]
    pretrain(toy, run, resume=True)
    assert_same_result(run, whole)


def test_log_lines_wait_while_the_disk_is_full(tmp_path):
    log = MetricsLog(tmp_path, 0)
    log.add({"step": 1})
    with files_limited_to(log.size + 3):
        log.add({"step": 2})
        with pytest.raises(lmcli.LmcliError, match=r"metrics\.jsonl: cannot be written"):
            log.flush()
    log.add({"step": 3})
    assert logged(tmp_path) == [{"step": 1}, {"step": 2}, {"step": 3}]


def test_a_log_cut_in_mid_line_stays_readable(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"st')
    MetricsLog(tmp_path, 1000).add({"step": 3})
    assert logged(tmp_path) == [{"step": 1}, {"step": 3}]


def test_two_runs_never_share_a_folder(toy, run, whole):
    refusals = []

    def intrude(step):
        if step == 3:
            with pytest.raises(lmcli.InputError, match="is being written by another run") as caught:
                pretrain(toy, run, resume=True)
            refusals.append(caught)

    with after_each_step(intrude):
        pretrain(toy, run, save_every=2)
    assert refusals
    assert_same_result(run, whole)
