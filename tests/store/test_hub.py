import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants

from lmcli import events
from lmcli.errors import InputError, LmcliError
from lmcli.store.hub import locate
from tests.store.mock_hub import hub  # noqa: F401

# ruff: noqa: F811

TOKENIZER = {"tokenizer.json": b"tokens", "tokenizer_config.json": b"{}", "chat_template.jinja": b"chat"}
SMALL = TOKENIZER | {"config.json": b'{"a": 1}', "lmcli.json": b'{"b": 2}'}
MODEL = SMALL | {"model.safetensors": b"w" * 1000}
CLUTTER = dict.fromkeys(
    ("pytorch_model.bin", "onnx/model.safetensors", "consolidated.safetensors", "vocab.txt"), b"unwanted"
)
INDEX = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
SHARDED = SMALL | {"model.safetensors.index.json": INDEX, "1.safetensors": b"1", "2.safetensors": b"2"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("names_errors", [True, False], ids=["hub", "mirror"])
@pytest.mark.parametrize("files", [MODEL, SHARDED], ids=["single", "sharded"])
def test_only_the_needed_files_are_downloaded_and_only_once(hub, files, names_errors):
    hub.names_errors = names_errors
    hub.publish("org/model", files | CLUTTER)
    folder = locate("org/model")
    assert contents(folder) == files
    assert locate("org/model") == folder
    assert hub.downloads == sorted(files)


def test_a_tokenizer_comes_without_weights_and_needs_no_config(hub):
    hub.publish("org/model", MODEL)
    assert contents(locate("org/model", weights=False)) == SMALL
    bare = {"vocab.json": b"{}", "merges.txt": b"a b"}
    hub.publish("bare", bare)
    assert contents(locate("bare", weights=False)) == bare


def test_revisions_are_kept_apart(hub):
    older = MODEL | {"model.safetensors": b"older"}
    hub.publish("org/model", MODEL)
    commit = hub.publish("org/model", older, "v1")
    assert contents(locate("org/model@v1")) == contents(locate(f"org/model@{commit}")) == older
    assert contents(locate("org/model")) == MODEL


def test_a_new_commit_replaces_the_cached_one_only_once_it_is_whole(hub):
    hub.publish("org/model", MODEL)
    locate("org/model")
    newer = MODEL | {"model.safetensors": b"newer"}
    hub.publish("org/model", newer)
    hub.failing["model.safetensors"] = 503
    assert contents(locate("org/model")) == MODEL
    hub.failing.clear()
    assert contents(locate("org/model")) == newer
    hub.stop()
    assert contents(locate("org/model")) == newer


def test_progress_is_events_and_nothing_is_printed(hub, capfd):
    hub.publish("org/model", MODEL)
    heard = []
    with events.listening(heard.append):
        locate("org/model")
    weights = [event for event in heard if event.total == 1000]
    assert [(event.done, event.finished) for event in weights] == [(0, False), (1000, False), (1000, True)]
    assert {(event.activity, event.unit) for event in heard} == {("downloading org/model", "bytes")}
    heard.clear()
    with events.listening(heard.append):
        locate("org/model")
    assert (heard, *capfd.readouterr()) == ([], "", "")


@pytest.mark.parametrize("files", [MODEL, SHARDED], ids=["single", "sharded"])
def test_a_cached_model_needs_no_network(hub, files, messages):
    hub.publish("org/model", files)
    folder = locate("org/model")
    hub.stop()
    assert locate("org/model") == folder
    assert f"using the cached copy of org/model: {hub.url} cannot be reached" in messages[0]

    (folder / max(name for name in files if name.endswith(".safetensors"))).unlink()
    started = time.monotonic()
    with pytest.raises(LmcliError, match=r"not in the cache, and .* cannot be reached") as caught:
        locate("org/model")
    assert caught.value.exit_status == 1
    assert time.monotonic() - started < 5
    assert locate("org/model", weights=False) == folder


def test_the_usual_variables_are_obeyed_and_torch_is_not_imported(hub, tmp_path):
    hub.publish("org/gated", MODEL)
    hub.tokens["org/gated"] = "hf_made_up"
    script = (
        "import sys; from lmcli.store.hub import locate; assert 'huggingface_hub' not in sys.modules;"
        "print(locate('org/gated')); assert 'torch' not in sys.modules"
    )
    variables = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    variables |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(**more):
        root = Path(__file__).parents[2]
        return subprocess.check_output([sys.executable, "-c", script], env=variables | more, cwd=root, text=True)

    folder = run(HF_TOKEN="hf_made_up")
    assert folder.startswith(str(tmp_path / "home" / "hub" / "models--org--gated"))
    hub.requests.clear()
    assert run(HF_HUB_OFFLINE="1") == folder
    assert not hub.requests


def test_offline_mode_is_named_when_it_is_the_obstacle(hub, monkeypatch):
    hub.publish("org/model", MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LmcliError, match=r"HF_HUB_OFFLINE is set\. Unset it"):
        locate("org/model")
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/modle", "the hub has no such model. Check the spelling"),
        ("org/mo--del", "the hub has no such model"),
        ("org/model@v9", "has no revision 'v9'"),
        ("org/gated", "is gated. Accept its terms .* HF_TOKEN"),
        ("org/pickled", "only as a pickle"),
        ("org/onnx", "has no model.safetensors"),
        ("org/tokenizer", "has no config.json"),
        ("org/torn", "lacks 2.safetensors"),
        ("org/escaping", "must name files in the same folder"),
    ],
)
def test_each_refusal_has_its_own_error(hub, name, message):
    hub.publish("org/model", MODEL)
    hub.publish("org/gated", MODEL)
    hub.tokens["org/gated"] = "hf_made_up"
    hub.publish("org/pickled", SMALL | {"pytorch_model.bin": b"pickle"})
    hub.publish("org/onnx", SMALL)
    hub.publish("org/tokenizer", TOKENIZER)
    hub.publish("org/torn", {name: SHARDED[name] for name in SHARDED if name != "2.safetensors"})
    hub.publish("org/escaping", SHARDED | {"model.safetensors.index.json": b'{"weight_map": {"a": "../x"}}'})
    with pytest.raises(InputError, match=message):
        locate(name)
    assert not [file for file in hub.downloads if file.endswith((".bin", ".safetensors"))]


def test_a_mirror_that_names_no_cause_still_gives_a_clear_error(hub):
    hub.names_errors = False
    hub.publish("org/model", MODEL)
    with pytest.raises(InputError, match="no such model or revision"):
        locate("org/model@v9")


def test_a_failing_hub_is_not_taken_for_a_missing_file(hub):
    hub.publish("org/model", MODEL)
    hub.failing["tokenizer_config.json"] = 503
    with pytest.raises(LmcliError, match="answered with status 503"):
        locate("org/model")


def test_a_cache_that_cannot_be_written_is_named(hub):
    hub.publish("org/model", MODEL)
    Path(constants.HF_HUB_CACHE).touch()
    with pytest.raises(LmcliError, match="hub-cache cannot be written"):
        locate("org/model")


@pytest.mark.parametrize("name", ["runs/mlm-009", "mine/model", "./model", "/no/such", "a/b/c", "my model"])
def test_a_missing_path_is_never_sent_to_the_hub(hub, name):
    Path("mine").mkdir()
    with pytest.raises(InputError, match="there is no such folder"):
        locate(name)
    assert not hub.requests


def test_a_local_folder_wins_unless_a_revision_is_named(hub):
    hub.publish("org/model", MODEL)
    Path("org/model").mkdir(parents=True)
    Path("org/model/config.json").touch()
    assert locate("org/model") == Path("org/model")
    with pytest.raises(InputError, match="is a file"):
        locate("org/model/config.json")
    with pytest.raises(InputError, match="is empty"):
        locate("")
    assert not hub.requests
    assert contents(locate("org/model@main")) == MODEL
