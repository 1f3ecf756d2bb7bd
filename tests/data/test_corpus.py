import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.data.corpora import BYTES, TEXTS, corpus_for, jsonl, write
from tests.support.jobs import FAMILIES, flags
from tests.support.models import model_of
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.config.schema import Config, Source, Training
from titanlite.data import manifest
from titanlite.data.loader import prefetched, to_microbatch
from titanlite.data.sources import Opener
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import initialize
from titanlite.ops.backends import pytorch_kernels
from titanlite.parallel.mesh import World
from titanlite.train.batches import BatchSource
from titanlite.train.job import resolve_job

CPU = torch.device("cpu")


def counting(file, start, stop):
    """Tokens that count up, so that each says where it came from."""
    np.save(file, np.arange(start, stop))
    return str(file)


def corpus(seed=0, rows=400, **settings):
    config = Config(training=Training(seq_len=4, **settings), debug={"seed": seed})
    return corpus_for(config, Opener(BYTES, 10_000), rows)


def test_each_row_comes_once_an_epoch_in_a_new_order(tmp_path):
    counting(tmp_path / "a.npy", 0, 130)
    counting(tmp_path / "b.npy", 130, 403)
    rows = corpus(dataset_path=str(tmp_path)).rows(np.arange(300))
    epochs = [epoch.tolist() for epoch in np.split(rows, 3)]
    epochs.append(corpus(seed=1, dataset_path=str(tmp_path)).rows(np.arange(100)).tolist())
    in_order = [list(range(first, first + 5)) for first in range(0, 400, 4)]
    assert [sorted(epoch) for epoch in epochs] == [in_order] * 4
    assert len(set(map(repr, [in_order, *epochs]))) == 5


@pytest.mark.parametrize("first", [99, 100, 101, 200])
def test_starting_at_an_epochs_end_gives_the_rows_of_an_unbroken_run(tmp_path, first):
    path = counting(tmp_path / "a.npy", 0, 401)
    unbroken = corpus(dataset_path=path).rows(np.arange(400))
    later = corpus(rows=first + 8, dataset_path=path).rows(np.arange(first, first + 8))
    assert np.array_equal(later, unbroken[first : first + 8])


def test_sources_mix_by_weight_and_report_their_epochs(tmp_path):
    a, b = counting(tmp_path / "a.npy", 0, 401), counting(tmp_path / "b.npy", 1000, 1801)
    mix = corpus(sources=[Source(dataset_path=a, weight=3), Source(dataset_path=b)])
    firsts = mix.rows(np.arange(400))[:, 0]
    assert sorted(firsts[firsts < 1000]) == sorted([*range(0, 400, 4)] * 3)
    assert len(set(firsts[firsts >= 1000])) == 100
    assert [line.split(", ")[2].split(". ")[0] for line in mix.describe()] == [
        "3 epochs",
        "0.5 epochs",
    ]


def test_held_out_tokens_are_never_trained_on(tmp_path):
    split = corpus(dataset_path=counting(tmp_path / "a.npy", 0, 404), holdout=0.25)
    split.sources[0].holdout.read(0, held := np.empty(101, np.int64))
    assert held.tolist() == list(range(303, 404))
    assert split.rows(np.arange(400)).max() == 300


def test_a_corpus_shorter_than_one_row_is_named(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt has 4 tokens .* fewer than one row of 5"):
        corpus(dataset_path=str(write(tmp_path / "a.txt", b"abc")))


def test_row_one_billion_of_a_hundred_billion_tokens_needs_no_index(tmp_path):
    shards = [{"file": f"shard-{n}.tokens", "tokens": 10**9, "sha256": "0"} for n in range(100)]
    for shard in shards:
        with (tmp_path / shard["file"]).open("wb") as file:
            file.truncate(2 * shard["tokens"])
    manifest.write(tmp_path, BYTES, {"tokens": 10**11, "shards": shards})
    far = corpus(rows=10**9 + 1, dataset_path=str(tmp_path))
    assert far.rows(np.array([10**9])).tolist() == [[0] * 5]


def batches_of_this_rank(words):
    job = resolve_job(load_config(None, words), dist.get_world_size(), None)
    feed = BatchSource(job, World(job.layout, CPU))
    feed.begin()
    return [torch.cat([m.tokens for m in feed.batch(step).microbatches]) for step in range(1, 11)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_any_number_of_ranks_prepares_once_and_sees_the_same_batches(tmp_path, ranks):
    file = write(tmp_path / "a.jsonl", jsonl([f"{n}{TEXTS[n % 4]}" for n in range(20)]))
    words = flags("llama3", f"--training.dataset_path={file}", "--training.global_batch_size=12")
    words += ["--training.local_batch_size=3", f"--training.data_cache={tmp_path / 'cache'}"]
    each = on_ranks(ranks, batches_of_this_rank, words)
    assert len(list((tmp_path / "cache").iterdir())) == 1
    seen = torch.cat([batch for step in zip(*each, strict=True) for batch in step])
    whole = corpus_for(load_config(None, words), Opener(BYTES, 257), 120)
    assert seen.tolist() == whole.rows(np.arange(120))[:, :-1].tolist()


def test_batches_are_read_in_order_off_the_training_thread_and_errors_arrive_as_they_are():
    def read(step):
        if step == 3:
            raise UserError("a bad id")
        return step, threading.get_ident() != threading.main_thread().ident

    with prefetched(read, range(10**9), pin=False) as batches:
        assert [next(batches) for _ in range(3)] == [(0, True), (1, True), (2, True)]
        with pytest.raises(UserError, match=r"^a bad id$"):
            next(batches)


def test_positions_and_documents_restart_after_each_boundary_and_in_each_row():
    batch = to_microbatch(np.array([[1, 0, 2, 3, 0], [4, 0, 0, 5, 6]]), eos=0)
    assert batch.labels.tolist() == [[0, 2, 3, 0], [0, 0, 5, 6]]
    assert batch.positions.tolist() == [[0, 1, 0, 1], [0, 1, 0, 0]]
    assert batch.documents.tolist() == [0, 2, 4, 6, 7, 8]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_packed_documents_logits_equal_its_logits_alone(family):
    model = Decoder(resolve(load_config(None, flags(family)))[1])
    initialize(model, 0, CPU)
    random = np.random.default_rng(0)
    documents = [[*random.integers(1, 256, length - 1), 0] for length in (3, 12, 1, 9, 7)]
    tokens = np.concatenate(documents).reshape(2, 16)
    batch = to_microbatch(np.pad(tokens, ((0, 0), (0, 1))), eos=0)
    context = ForwardContext(pytorch_kernels(CPU, torch.float32), batch.positions, batch.documents)
    alone = torch.cat([model(torch.tensor([document]))[0] for document in documents])
    packed = model(batch.tokens, None, context).flatten(0, 1)
    torch.testing.assert_close(packed, alone, rtol=1e-5, atol=1e-5)
    assert not torch.allclose(model(batch.tokens).flatten(0, 1), alone, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "flavor", "masks"),
    [
        *(("llama3", flavor, flavor != "8B") for flavor in ("8B", "8B_flex", "8B_varlen")),
        *(("deepseek_v3", flavor, True) for flavor in ("debugmodel_flex_attn", "16B", "671B")),
    ],
)
def test_torchtitans_masking_flavors_mask(name, flavor, masks):
    assert model_of(name=name, flavor=flavor)[1].mask_documents == masks
