"""The Hub's client reads HF_ENDPOINT once, so these tests open datasets in a new process."""

import gzip
import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.data.corpora import BYTES, byte_ids, jsonl, parquet, write
from titanlite.data.formats import ReadOptions
from titanlite.data.sources import Opener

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
from titanlite.data.sources import Opener
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError

for name, rows in json.loads(sys.argv[1]):
    try:
        opener = Opener(load_tokenizer("bytes"), 257)
        corpus = Corpus(Config(training=Training(dataset=name, seq_len=8)), opener, rows)
        print(json.dumps([corpus.fingerprint, corpus.rows(np.arange(rows)).tolist()]))
    except UserError as error:
        print(json.dumps(str(error)))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repo, _, name = path.split("/datasets/")[-1].partition(f"/resolve/{REVISION}/")
        if repo not in FILES:
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            return
        blobs = {n: hashlib.sha1(data).hexdigest() for n, data in FILES[repo].items()}
        siblings = [{"rfilename": n, "blobId": blob} for n, blob in blobs.items()]
        info = {"id": repo, "sha": REVISION, "siblings": siblings, "cardData": CARDS.get(repo)}
        body = FILES[repo][name] if name else json.dumps(info).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", f'"{blobs.get(name)}"')
        self.end_headers()
        if self.command == "GET":
            self.server.fetched += [name] * bool(name)
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = []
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
