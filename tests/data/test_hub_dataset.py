"""The Hub's client reads HF_ENDPOINT once, so tests start a new process, or patch what it read."""

import contextlib
import gzip
import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import torch.distributed as dist
from huggingface_hub import constants

from tests.data.corpora import BYTES, byte_ids, jsonl, parquet, write
from tests.support.ranks import on_ranks
from tests.support.runs import command
from titanlite.data.formats import ReadOptions
from titanlite.data.hub_dataset import HubDataset, _select
from titanlite.data.marks import UNCOUNTED
from titanlite.data.sources import Opener
from titanlite.data.tokenizer_json import hugging_face_files
from titanlite.errors import UserError
from titanlite.hub import _list_model, download_model, shared
from titanlite.runtime.hub_answers import first_rank_asks_the_hub

REVISION = "a" * 40
TRAIN = [f"en/c4-train.0000{n}-of-00003.json.gz" for n in range(3)]
VALIDATION = "en/c4-validation.00000-of-00001.json.gz"
C4_FILES = zip([*TRAIN, VALIDATION, "realnewslike/c4-train.0.json.gz"], "abcvx", strict=True)
FILES = {
    "allenai/c4": {name: gzip.compress(jsonl([letter * 80])) for name, letter in C4_FILES},
    "some/set": {
        "README.md": b"About",
        "data/train-0.parquet": parquet(["p" * 80]),
        "data/test-0.parquet": parquet(["q" * 80]),
    },
}
SPLITS = [{"split": s, "path": f"en/c4-{s}.*.json.gz"} for s in ("train", "validation")]
CARDS = {
    "allenai/c4": {"configs": [{"config_name": "en", "data_files": SPLITS}, {"config_name": "de"}]}
}
CLIENT = """
import json, sys
import numpy as np
from titanlite.config.schema import Config, Training
from titanlite.data.corpus import Corpus
from titanlite.data.timeline import Position, Stretch
from titanlite.data.sources import Opener
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError

for name, rows in json.loads(sys.argv[1]):
    try:
        opener = Opener(load_tokenizer("bytes"), 257)
        corpus = Corpus(Config(training=Training(dataset=name, seq_len=8)), opener)
        corpus.follow([Stretch(Position(), 1, 8, (1,))], [0], rows)
        print(json.dumps([corpus.fingerprint, corpus.rows(np.arange(rows)).tolist()]))
    except UserError as error:
        print(json.dumps(str(error)))
"""


class Hub(BaseHTTPRequestHandler):
    """As on the real one, a description lists only some files, and the tree comes in pages."""

    def do_GET(self):
        url = urlsplit(self.path)
        parts = re.fullmatch(
            r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/(\w+)/?(.*))?", unquote(url.path)
        )
        _, repo, verb, revision, name = parts.groups()
        step = f"{self.command} {verb if verb in ('tree', 'resolve') else 'info'}"
        self.server.requests.append(f"{step} {repo} {name or ''}".strip())
        if faults := self.server.faults.get(step):
            if (fault := faults.pop(0)) is not None:  # None drops the connection.
                self.answer(*fault)
            return
        files = self.server.files.get(repo)
        if files is None or revision not in (None, REVISION):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        blobs = {n: hashlib.sha1(data).hexdigest() for n, data in files.items()}
        if verb == "resolve":
            self.server.fetched += [name] * (self.command == "GET")
            headers = {"X-Repo-Commit": REVISION, "ETag": f'"{blobs[name]}"'}
            return self.answer(200, headers, files[name])
        if verb == "tree":
            query = parse_qs(url.query)
            deep = query["recursive"][0].lower() == "true"
            tree = [{"type": "directory", "path": "en", "oid": "0"}]
            tree += [
                {"type": "file", "path": n, "oid": blobs[n], "size": len(files[n])}
                for n in files
                if deep or "/" not in n
            ]
            end = int(query.get("cursor", [0])[0]) + 3
            rest = f"http://{self.headers['Host']}{url.path}?recursive={deep}&cursor={end}"
            headers = {"Link": f'<{rest}>; rel="next"'} if end < len(tree) else {}
            return self.answer(200, headers, json.dumps(tree[end - 3 : end]).encode())
        siblings = [{"rfilename": n, "blobId": blob} for n, blob in blobs.items()][:1]
        info = {"id": repo, "sha": REVISION, "siblings": siblings, "cardData": CARDS.get(repo)}
        self.answer(200, {}, json.dumps(info).encode())

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.faults, server.fetched, server.requests = dict(FILES), {}, [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


def ask(port, home, *requests):
    env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "XDG_CACHE_HOME": str(home)}
    env |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", CLIENT, json.dumps(requests)]
    return list(map(json.loads, subprocess.check_output(command, env=env).splitlines()))


def letters(rows):
    return "".join(chr(row[0]) for row in rows)


def test_a_run_fetches_what_it_needs_and_a_longer_one_keeps_its_rows(hub, closed_port, tmp_path):
    (short,) = ask(hub.server_port, tmp_path, ("c4", 15))
    assert hub.fetched == TRAIN[:2]
    assert ask(closed_port, tmp_path, ("c4", 15)) == [short]
    ((fingerprint, rows),) = ask(hub.server_port, tmp_path, ("c4", 60))
    assert hub.fetched == TRAIN
    assert [fingerprint, rows[:15]] == short
    assert letters(rows[:30]) == "a" * 10 + "b" * 10 + "c" * 10
    assert sorted(rows[30:]) == sorted(rows[:30]) and rows[30:] != rows[:30]


def test_a_dataset_of_examples_is_fetched_as_needed_and_learns_its_answers(
    hub, closed_port, tmp_path
):
    pairs = {letter: json.dumps({"prompt": "?", "completion": letter}) for letter in "ab"}
    hub.files["some/pairs"] = {f"train-{k}.jsonl": f"{v}\n".encode() * 3 for k, v in pairs.items()}
    (short,) = ask(hub.server_port, tmp_path, ("some/pairs", 3))
    assert hub.fetched == ["train-a.jsonl"]
    assert ask(closed_port, tmp_path, ("some/pairs", 3)) == [short]
    ((_, rows),) = ask(hub.server_port, tmp_path, ("some/pairs", 6))
    counted = [[token for token in row if not token & UNCOUNTED] for row in rows]
    assert counted == [byte_ids([letter]) for letter in "aaabbb"]


def test_names_choose_the_subset_and_the_split(hub, tmp_path):
    found = {"c4_validation": "v", "some/set": "p", "some/set::test": "q"}
    refused = {"allenai/c4": "It has en, de", "some/set::dev": "'dev'", "no/set": "Check the name"}
    answers = ask(hub.server_port, tmp_path, *((name, 20) for name in found | refused))
    assert [set(letters(rows)) for _, rows in answers[:3]] == list(map(set, found.values()))
    for answer, why in zip(answers[3:], refused.values(), strict=True):
        assert why in answer


def test_with_no_network_the_error_says_how_to_use_local_files(closed_port, tmp_path):
    (message,) = ask(closed_port, tmp_path, ("c4", 1))
    assert "allenai/c4" in message and "no network" in message and "dataset_path" in message


@pytest.mark.parametrize(
    ("names", "taken"), [([TRAIN[0], VALIDATION], 1), (["de/a.jsonl", "en/a.jsonl"], 2)]
)
def test_only_a_clone_of_c4_is_narrowed_to_its_split(tmp_path, names, taken):
    for name in names:
        write(tmp_path / name, jsonl(["text"]))
    opened = Opener(BYTES, 257).open("c4_validation", str(tmp_path), ReadOptions())
    assert len(next(opened.parts)) == len(byte_ids(["text"] * taken))


@contextlib.contextmanager
def client_of(port, cache):
    """Point this process's client at the mock. Yield the list of its waits, which take no time."""
    endpoint, waits = f"http://127.0.0.1:{port}", []
    _list_model.cache_clear()
    with (
        mock.patch.multiple(
            constants,
            ENDPOINT=endpoint,
            HUGGINGFACE_CO_URL_TEMPLATE=endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(cache),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_TELEMETRY=True,
        ),
        mock.patch("titanlite.hub_retries.time", time=time.time, sleep=waits.append),
        mock.patch("huggingface_hub.utils._http.time", sleep=waits.append),
    ):
        yield waits


@pytest.mark.parametrize("step", ["GET info", "GET tree", "HEAD resolve", "GET resolve"])
def test_a_passing_failure_of_any_request_is_outlasted(hub, tmp_path, step):
    hub.faults[step] = [(503, {}), (429, {}), None]
    with client_of(hub.server_port, tmp_path), mock.patch("huggingface_hub.file_download.time"):
        dataset = HubDataset("allenai/c4:en", "train", tmp_path)
        assert list(dataset.files) == TRAIN
        assert dataset.download(TRAIN[2]).read_bytes() == FILES["allenai/c4"][TRAIN[2]]
    assert not hub.faults[step]


def test_waits_grow_and_are_as_long_as_the_hub_asks(hub, tmp_path):
    hub.faults["GET info"] = [
        (429, {"Retry-After": "90"}),
        (429, {"Retry-After": formatdate(time.time() + 200, usegmt=True)}),
        (429, {"RateLimit": '"api";r=0;t=55'}),
        *[(500, {})] * 5,
    ]
    with client_of(hub.server_port, tmp_path) as waits:
        with pytest.raises(UserError, match="500"):
            HubDataset("some/set", "train", tmp_path)
        with pytest.raises(UserError, match="Check the name"):
            HubDataset("no/set", "train", tmp_path)
    assert waits == [90, pytest.approx(200, abs=20), 56, 4, 8, 16, 32]


def test_a_fetched_model_opens_with_no_network(hub, closed_port, tmp_path):
    hub.files["some/model"] = {"config.json": b"{}", "other/config.json": b"", "a.bin": b""}
    with client_of(hub.server_port, tmp_path):
        folder = download_model("some/model", ["*.json"])
    assert hub.fetched == ["config.json"]
    with client_of(closed_port, tmp_path):
        assert download_model("some/model", ["*.json"]) == folder
        with pytest.raises(UserError, match="no network"):
            download_model("some/model", ["*.bin"])
        with pytest.raises(UserError, match="no network"):
            download_model("some/model", ["*.json", "*.bin"])


def test_a_short_list_that_was_pinned_is_kept_and_named(hub, tmp_path):
    with client_of(hub.server_port, tmp_path), mock.patch("titanlite.data.hub_dataset.log") as log:
        HubDataset("allenai/c4:en", "train", tmp_path)
        log.warning.assert_not_called()
        (pin,) = tmp_path.glob("hub-*.json")
        pin.write_text(json.dumps({"revision": REVISION, "files": {TRAIN[0]: "0"}}))
        assert HubDataset("allenai/c4:en", "train", tmp_path).files == {TRAIN[0]: "0"}
    assert "only 1 of the 3 files" in log.warning.call_args.args[0]


def train_from_the_hub(port, folder, shares_caches, dataset):
    cache = folder / ("cache" if shares_caches else f"cache-{dist.get_rank()}")
    keys = ("model.flavor", "model.hf_assets_path", "checkpoint.initial_load_path")
    flags = [f"--{key}=some/model" for key in keys]
    flags += [f"--job.dump_folder={folder / 'run'}", f"--training.dataset={dataset}"]
    flags += ["--model.name=llama3", "--training.seq_len=8", "--training.local_batch_size=1"]
    flags += ["--training.steps=1", "--validation.no-enable", "--checkpoint.no-enable"]
    flags += ["--metrics.no-enable-tensorboard"]
    environment = mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache))
    with client_of(port, cache), environment:
        return command("train", *flags)


@pytest.mark.parametrize("caches", [1, 2])
def test_of_two_ranks_one_asks_and_one_for_each_cache_downloads(hub, tmp_path, caches):
    from tests.support.hugging_face import random_model  # The ranks do without transformers.

    random_model("llama").save_pretrained(tmp_path / "theirs")
    files = {
        n: (tmp_path / "theirs" / n).read_bytes() for n in ("config.json", "model.safetensors")
    }
    files["tokenizer.json"] = hugging_face_files(BYTES)["tokenizer.json"].encode()
    hub.files["some/model"], hub.faults["GET info"] = files, [(429, {})]
    for said in on_ranks(2, train_from_the_hub, hub.server_port, tmp_path, caches == 1, "some/set"):
        assert said.status == 0, said.err
    expected = {"GET info some/model": 2, "GET info some/set": 1}
    expected |= {"GET tree some/model": 2, "GET tree some/set": 2}  # Each has two pages.
    for file in (*(f"some/model {name}" for name in files), "some/set data/train-0.parquet"):
        expected |= {f"HEAD resolve {file}": caches, f"GET resolve {file}": caches}
    assert Counter(hub.requests) == expected


def answers_on_a_rank():
    def refuse():
        raise UserError(f"rank {dist.get_rank()} was refused")

    with first_rank_asks_the_hub(timeout=60):
        long = shared("a long list", lambda: [dist.get_rank(), "x" * 9_000_000])
        with pytest.raises(UserError, match="rank 0 was refused"):
            shared("a private model", refuse)
    with first_rank_asks_the_hub(timeout=0.1):
        if dist.get_rank() == 1:
            with pytest.raises(UserError, match="put it on every node"):
                shared("a long list", list)
    return long[0], len(long[1])


def test_every_rank_gets_the_first_ones_answer_or_error_and_none_waits_for_ever():
    assert on_ranks(2, answers_on_a_rank) == [(0, 9_000_000)] * 2


@pytest.mark.parametrize(
    ("names", "taken"),
    [(["LICENSE.txt", "a.csv"], ["a.csv"]), (["a.csv", "b.csv", "meta.json"], ["a.csv", "b.csv"])],
)
def test_a_dataset_of_tables_is_not_taken_for_the_files_beside_them(names, taken):
    assert _select("some/set", names, [{}], "", "train") == taken
