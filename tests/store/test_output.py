import errno
import fcntl
import threading
from pathlib import Path

import pytest

from lmcli.errors import InputError
from lmcli.store import output as output_module
from lmcli.store.manifest import Manifest, read_manifest
from lmcli.store.output import Output, check_output


class Killed(BaseException):
    pass


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results" / "out"


@pytest.fixture
def short_wait(monkeypatch):
    monkeypatch.setattr(output_module, "_LOCK_WAIT_SECONDS", 0.1)


def opened(out, **flags):
    return Output(out, "model", Manifest("model"), **flags)


def write(out, text, **flags):
    with opened(out, **flags) as output:
        (output.folder / f"{text}.txt").write_text(text)
        return output.finish({"text": text})


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_folder_is_marked_finished_last(out):
    with opened(out) as output:
        assert not read_manifest(out).finished
        line = output.finish({"score": 1})
    assert line == {"kind": "model", "path": str(out), "score": 1}
    assert read_manifest(out).finished
    assert tree(out) == ["lmcli.json"]


def test_without_a_name_folders_are_numbered(workspace):
    assert [write(None, "a")["path"] for _ in range(2)] == [str(workspace / f"model-00{n}") for n in (1, 2)]


def test_what_would_be_lost_is_refused(out, tmp_path):
    write(out, "first")
    with pytest.raises(InputError, match="already holds a finished model"):
        write(out, "second")
    with pytest.raises(InputError, match="is a file"):
        write(out / "first.txt", "second", overwrite=True)
    with pytest.raises(InputError, match="files that lmcli did not write"):
        write(out.parent, "second", overwrite=True)
    assert tree(out.parent) == ["out", "out/first.txt", "out/lmcli.json"]


def test_checkpoints_go_only_with_overwrite(out):
    with opened(out):
        (out / "checkpoints" / "step-000001").mkdir(parents=True)
    with pytest.raises(InputError, match="holds an unfinished run"):
        opened(out)
    with opened(out, resume=True):
        assert (out / "checkpoints" / "step-000001").is_dir()
    write(out, "new", overwrite=True)
    assert tree(out) == ["lmcli.json", "new.txt"]


def test_a_refused_input_leaves_no_folder(out):
    with pytest.raises(InputError), opened(out):
        raise InputError("bad")
    assert not out.exists()


@pytest.mark.parametrize("failure", [InputError("bad"), OSError("full"), Killed()])
def test_overwrite_keeps_the_earlier_result_until_the_new_one_is_whole(out, failure):
    write(out, "first")
    with pytest.raises(type(failure)), opened(out, overwrite=True) as output:
        (output.folder / "half.txt").touch()
        raise failure
    assert read_manifest(out).result == {"text": "first"}
    assert tree(out) == ["first.txt", "lmcli.json"]
    write(out, "second", overwrite=True)
    assert tree(out.parent) == ["out", "out/lmcli.json", "out/second.txt"]


@pytest.mark.parametrize("renames_done", [0, 1, 2])
def test_a_swap_that_was_killed_is_completed(out, monkeypatch, renames_done):
    write(out, "first")
    rename, done = Path.rename, []

    def mortal(source, target):
        if len(done) < renames_done:
            done.append(rename(source, target))
        if len(done) == renames_done:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", mortal)
        write(out, "second", overwrite=True)
    with pytest.raises(InputError, match="already holds a finished model"):
        check_output(out, overwrite=False)
    assert read_manifest(out).result == {"text": "second"}
    assert tree(out.parent) == ["out", "out/lmcli.json", "out/second.txt"]


def test_overwrite_follows_a_link(out, tmp_path):
    write(out, "first")
    (link := tmp_path / "latest").symlink_to(out)
    write(link, "second", overwrite=True)
    assert link.is_symlink()
    assert tree(out) == ["lmcli.json", "second.txt"]


def test_the_current_folder_is_not_replaced(out, monkeypatch):
    write(out, "first")
    monkeypatch.chdir(out)
    with pytest.raises(InputError, match="the current folder"):
        write(".", "second", overwrite=True)
    assert tree(out.parent) == ["out", "out/first.txt", "out/lmcli.json"]


@pytest.mark.parametrize("replacing", [False, True])
def test_a_second_writer_is_refused(out, short_wait, replacing):
    if replacing:
        write(out, "earlier")
    with opened(out, overwrite=True) as output:
        (output.folder / "mine.txt").touch()
        with pytest.raises(InputError, match="being written by another run"):
            write(out, "intruder", overwrite=True)
        output.finish({})
    assert tree(out) == ["lmcli.json", "mine.txt"]


@pytest.mark.parametrize("moment", ["before it asks", "while it waits"])
def test_a_run_that_finishes_under_a_newcomer_keeps_its_result(out, monkeypatch, moment):
    first = opened(out).__enter__()
    lock = output_module._lock

    def finish():
        first.finish({"text": "first"})
        first.__exit__(None, None, None)

    def late_lock(folder):
        finish() if moment == "before it asks" else threading.Timer(0.1, finish).start()
        return lock(folder)

    monkeypatch.setattr(output_module, "_lock", late_lock)
    with pytest.raises(InputError, match="being written by another run"):
        write(out, "second")
    assert read_manifest(out).result == {"text": "first"}


def test_a_file_system_without_locks_gets_a_warning(out, monkeypatch, messages):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert write(out, "first")["text"] == "first"
    assert "cannot be locked" in messages[0]
