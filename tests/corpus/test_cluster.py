"""`--cluster`, on a scheduler and two worker processes that listen on 127.0.0.1 and start in another folder."""

import gzip
import io
import json
import os
import random
import signal
import socket
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import LocalCluster

import lmcli
from lmcli.corpus.cluster import sifting
from lmcli.corpus.cluster.job import Job
from lmcli.corpus.dedup import duplicates
from lmcli.data.corpora import parts
from lmcli.data.corpora.files import CorpusOptions, open_corpus_files
from lmcli.data.shards.files import ShardFiles
from lmcli.errors import InputError, LmcliError
from lmcli.store.manifest import read_manifest
from tests.corpus.texts import ENGLISH, GERMAN, distinct_texts, near_copy, read_jsonl, write_jsonl

LOOPBACK = "127.0.0.1"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("dask"))
    with (
        dask.config.set({"temporary-directory": scratch, "distributed.worker.profile.enabled": False}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
    ):
        processes = [psutil.Process(), *psutil.Process().children()]
        ports = [port for process in processes for port in process.net_connections() if port.status == "LISTEN"]
        assert {port.laddr.ip for port in ports} == {LOOPBACK}
        yield cluster.scheduler_address


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 60_000)


@pytest.fixture
def corpus():
    """Two files that are divided, and small ones of other formats. Copies lie far from their originals."""
    draw, texts = random.Random(0), distinct_texts(1100, words=24)
    copies = [near_copy(f"{text} and so on", 0.7, draw) for text in draw.choices(texts, k=300)]
    copies += draw.choices(texts + copies, k=150) + [ENGLISH, GERMAN, "", "<b>cafÃ©</b>"] * 3
    draw.shuffle(copies)
    Path("raw").mkdir()
    write_jsonl("raw/a.jsonl", [{"id": number, "text": text} for number, text in enumerate(texts + copies)])
    Path("raw/b.txt").write_text("".join(f"Fähre {number}.\r\n" for number in range(6000)))
    Path("raw/c.jsonl.gz").write_bytes(gzip.compress(Path(write_jsonl("c", copies[:40])).read_bytes()))
    Path("raw/d.csv").write_text(f'id,text\n1,"{ENGLISH}"\n2,{texts[7]}\n')
    return "raw"


def content(path):
    path = Path(path)
    if path.is_dir():
        return {file.name: content(file) for file in path.iterdir()}
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def outcome(stage, inputs, name, out="out.jsonl", **options):
    places = {"split_into" if out == "split" else "out": f"{name}/{out}", "rejects": f"{name}/rejects.jsonl"}
    return stage(inputs, **places, **options) | {"path": None}, content(name)


def test_large_plain_files_are_divided_and_small_ones_grouped(corpus):
    Path("raw/e.jsonl.gz").write_bytes(gzip.compress(Path("raw/a.jsonl").read_bytes(), 0))
    Path("raw/f.txt").write_bytes(Path("raw/b.txt").read_text().encode("utf-16"))
    (files,) = open_corpus_files([corpus], CorpusOptions(), Path("cache"))
    found = Counter(" ".join(file.path.name for file in part) for part in parts.parts_of(files))
    assert found.pop("a.jsonl") >= 3
    assert found == {"b.txt": 2, "c.jsonl.gz d.csv": 1, "e.jsonl.gz": 1, "f.txt": 1}


@pytest.mark.parametrize(
    ("command", "inputs", "options"),
    [
        ("clean", "raw", {"out": "out.jsonl.gz"}),
        ("filter", "raw", {"limit": "min-words=25", "rules": "min-words,stop-words"}),
        ("lang", ["raw/c.jsonl.gz", "raw/a.jsonl"], {"out": "split", "keep": "en,de"}),
        ("dedup", ["raw", "raw/d.csv"], {"exact": True, "against": "raw/d.csv"}),
    ],
)
def test_the_output_is_a_local_runs(address, corpus, workspace, command, inputs, options):
    stage = getattr(lmcli, f"corpus_{command}")
    result, files = outcome(stage, inputs, "local", procs=1, **options)
    assert result["kept"] and result["rejected"]
    assert outcome(stage, inputs, "spread", cluster=address, **options) == (result, files)
    assert not list((workspace / "cache/cluster").iterdir())


def test_dedup_over_buckets_is_a_local_runs_though_it_is_stopped_again_and_again(address, corpus, monkeypatch):
    monkeypatch.setattr(duplicates, "KEYS_AT_ONCE", 600)
    local = outcome(lmcli.corpus_dedup, "raw/a.jsonl", "local", procs=1, similarity=0.9)
    assert local[0]["reasons"]["duplicate"] > 50 and local[0]["reasons"]["near-duplicate"] > 5
    once, run, stops, sent = Job.once, Job.run, ["signing", "joining", "runs1", "buckets1", "sifting"], Counter()

    def stopping(job, step, tasks, **options):
        job.step = step
        done = once(job, step, tasks, **options)
        if step in stops:
            stops.remove(step)
            raise KeyboardInterrupt
        job.step = None
        return done

    def counting(job, activity, works):
        sent[job.step] += len(works)
        return run(job, activity, works)

    monkeypatch.setattr(Job, "once", stopping)
    monkeypatch.setattr(Job, "run", counting)
    for _ in range(len(stops)):
        with pytest.raises(KeyboardInterrupt):
            outcome(lmcli.corpus_dedup, "raw/a.jsonl", "spread", cluster=address, similarity=0.9)
        assert not list(Path("spread").iterdir())
    assert outcome(lmcli.corpus_dedup, "raw/a.jsonl", "spread", cluster=address, similarity=0.9) == local
    assert sent["runs1"] == sent["buckets1"] == 3 and sent["signing"] == sent["sifting"] == sent["joining"] >= 3


def test_shards_hold_a_local_runs_tokens(address, corpus):
    lmcli.tokenize_train("raw/d.csv", vocab=200, kind="wordpiece", out="tokenizer")

    def made(name, **options):
        result = lmcli.tokenize_corpus(corpus, tokenizer="tokenizer", out=name, **options) | {"path": None}
        manifest = read_manifest(Path(name))
        files = ShardFiles(Path(name), listing := manifest.settings.pop("shards"))
        shards = [shard._replace(separators=shard.separators + start) for start, shard in files]
        arrays = [np.concatenate(column).tobytes() for column in zip(*shards, strict=True)]
        return len(listing), result, manifest.settings, manifest.inputs, arrays

    local, spread = made("local"), made("spread", cluster=address)
    assert spread[1:] == local[1:] and spread[0] > 4 and local[1]["unknown_rate"] > 0


def test_the_tokenize_command_takes_a_cluster_for_shards_only(address):
    lmcli.tokenize_train(write_jsonl("in.jsonl", [ENGLISH, GERMAN]), vocab=300)
    command = [sys.executable, "-m", "lmcli", "tokenize", "in.jsonl", "--cluster", address]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    shards, tokens = (
        subprocess.run(command + more, capture_output=True, text=True, env=environment) for more in (["-o", "s"], [])
    )
    assert "Threads in the cluster" in shards.stderr
    assert json.loads(shards.stdout) == lmcli.tokenize_corpus("in.jsonl", out="local") | {"path": "s"}
    assert tokens.returncode == 2 and "Give -o a folder" in tokens.stderr


def watched(log, mishap, sifter, part, places, folder):
    """On a worker. The second span of a file meets the mishap, once, with its output written but no receipt."""
    with log.open("a") as file:
        print(number := folder.name.partition("-")[0], file=file)
    facts = sifting._write_part(sifter, part, places, folder)
    if number == "1" and log.read_text().split().count("1") == 1:
        if mishap == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise LmcliError("the disk is full.")
    return facts


def test_a_killed_worker_costs_only_its_part(address, corpus, monkeypatch):
    local = outcome(lmcli.corpus_clean, corpus, "local", procs=1)
    monkeypatch.setattr(sifting, "_write_part", partial(watched, log := Path("log").absolute(), "kill"))
    assert outcome(lmcli.corpus_clean, corpus, "spread", cluster=address) == local
    tries = Counter(log.read_text().split())
    assert tries.pop("1") == 2 and len(tries) > 3 and set(tries.values()) == {1}


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_rerun_skips_finished_parts_unless_the_input_changed(address, corpus, monkeypatch, messages, is_changed):
    with monkeypatch.context() as patch:
        patch.setattr(sifting, "_write_part", partial(watched, log := Path("log").absolute(), "fail"))
        with pytest.raises(LmcliError, match="the disk is full"):
            outcome(lmcli.corpus_clean, corpus, "spread", cluster=address)
        if is_changed:
            (path := Path("raw/a.jsonl")).write_text(path.read_text().replace("ferry", "barge"))
        spread = outcome(lmcli.corpus_clean, corpus, "spread", cluster=address)
    assert spread == outcome(lmcli.corpus_clean, corpus, "local", procs=1)
    assert log.read_text().split().count("0") == 1 + is_changed
    assert any("parts are done already" in text for text in messages) != is_changed


@pytest.mark.parametrize("line", [b'{"text": "cut\n', b'{"text": "caf\xe9"}\n'])
def test_a_bad_record_far_into_a_file_is_named_by_its_line_or_rejected(address, corpus, line):
    lines = Path("raw/a.jsonl").read_bytes().splitlines(keepends=True)
    Path("bad.jsonl").write_bytes(b"".join([*lines[:1500], line, *lines[1500:]]))
    with pytest.raises(InputError, match=r"^bad\.jsonl, line 1501: "):
        lmcli.corpus_filter("bad.jsonl", rules="none", out="out.jsonl", cluster=address)
    stage = partial(lmcli.corpus_filter, rules="none", on_error="reject")
    assert outcome(stage, "bad.jsonl", "spread", cluster=address) == outcome(stage, "bad.jsonl", "local", procs=1)


def test_a_scheduler_file_names_the_cluster_and_the_input_may_be_replaced(address):
    Path("scheduler.json").write_text(json.dumps({"address": address}))
    write_jsonl("in.jsonl", ["one", "two", "one"])
    lmcli.corpus_dedup("in.jsonl", exact=True, out="in.jsonl", overwrite=True, cluster="scheduler.json")
    assert read_jsonl("in.jsonl") == [{"text": "one"}, {"text": "two"}]


def test_a_file_that_a_worker_cannot_see_is_explained(address, monkeypatch):
    run = Job.run
    monkeypatch.setattr(Job, "run", lambda *given: Path("in.jsonl").unlink() or run(*given))
    with pytest.raises(InputError, match=r"in\.jsonl: is not there for the worker .* shared storage"):
        lmcli.corpus_clean(write_jsonl("in.jsonl", ["one"]), out="out.jsonl", cluster=address)


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        ("corpus_clean", {"inputs": "-"}, "stdin: is a pipe"),
        ("corpus_clean", {"out": io.BytesIO()}, "cannot write to a pipe"),
        ("corpus_clean", {"procs": 2}, "choose one"),
        ("corpus_clean", {"cluster": "missing.json"}, "is neither"),
        ("corpus_clean", {"cluster": ""}, "is neither"),
        ("corpus_clean", {}, "no Dask scheduler answers"),
        ("corpus_filter", {"model": "any", "keep": "good"}, "--model runs on one machine"),
        ("corpus_mix", {}, "on one machine"),
    ],
)
def test_what_cannot_work_is_refused(stage, options, message):
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind((LOOPBACK, 0))
        usual = {"inputs": write_jsonl("in.jsonl", ["one"]), "out": "out.jsonl"}
        with pytest.raises(InputError, match=message):
            getattr(lmcli, stage)(**usual | {"cluster": f"tcp://{LOOPBACK}:{deaf.getsockname()[1]}"} | options)
    assert not Path("out.jsonl").exists()
