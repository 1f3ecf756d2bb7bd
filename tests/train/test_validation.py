import math

import pytest
import torch
import torch.nn.functional as F

import titanlite
from tests.data.corpora import EOS, TEXTS, byte_ids, jsonl, write
from tests.support.jobs import FAMILIES, flags, make_state, metrics
from tests.support.ranks import on_ranks
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import initialize
from titanlite.train.batches import BatchSource
from titanlite.train.faults import Faults
from titanlite.train.validation import validate

SEQ_LEN = 20


@pytest.fixture
def job(tmp_path):
    file = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    words = [f"--training.dataset_path={file}", f"--validation.seq_len={SEQ_LEN}"]
    words += ["--validation.enable", "--validation.local_batch_size=3", "--validation.steps=-1"]
    return lambda family, *more: titanlite.load_config(None, flags(family, *words, *more))


def validate_at_start(config):
    state = make_state(config)
    return validate(state, BatchSource(state.job, state.world), Faults(state.world, 1))


@torch.no_grad()
def by_hand(config, ids):
    """One row at a time or, with masking, one document at a time, from the logits."""
    shape = resolve(config)[1]
    model = Decoder(shape)
    initialize(model, config.debug.seed, torch.device("cpu"))
    tokens, labels = torch.tensor(ids[:-1]), torch.tensor(ids[1:])
    cuts = [
        at
        for at in range(1, len(tokens))
        if at % SEQ_LEN == 0 or (shape.mask_documents and ids[at - 1] == EOS)
    ]
    logits = torch.cat([model(run[None])[0] for run in tokens.tensor_split(cuts)])
    nats = F.cross_entropy(logits, labels, reduction="sum").item()
    return {
        "validation_loss": nats / len(labels),
        "validation_bits_per_byte": nats / math.log(2) / (labels != EOS).sum().item(),
    }


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("family", "masked"), [("llama3", "false"), ("gpt_oss", "true")])
def test_loss_and_bits_per_byte_count_each_token_once(job, tmp_path, ranks, family, masked):
    path = f"--validation.dataset_path={tmp_path / 'a.jsonl'}"
    config = job(family, path, f"--model.args.mask_documents={masked}")
    expected = pytest.approx(by_hand(config, byte_ids(TEXTS)), rel=1e-5)
    assert on_ranks(ranks, validate_at_start, config) == [expected] * ranks


def test_the_holdout_is_the_end_of_the_corpus_and_steps_limit_it(job):
    config, ids = job("llama3", "--training.holdout=0.5", "--validation.steps=1"), byte_ids(TEXTS)
    expected = by_hand(config, ids[len(ids) // 2 :][: 3 * SEQ_LEN + 1])
    assert on_ranks(1, validate_at_start, config) == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.parametrize(("family", "ranks"), list(zip(FAMILIES, (1, 2, 1, 1), strict=True)))
def test_validation_runs_at_its_interval_and_changes_no_bit_of_training(
    job, tmp_path, family, ranks
):
    runs = []
    for switch in "enable", "no-enable":
        words = "--training.holdout=0.2", "--training.steps=5", "--validation.freq=3"
        config = job(
            family, *words, f"--validation.{switch}", f"--job.dump_folder={tmp_path / switch}"
        )
        runs.append(metrics(on_ranks(ranks, titanlite.run, config)[0]))
    assert [line["step"] for line in runs[0] if "validation_loss" in line] == [1, 3, 5]
    on, off = ([(line["loss"], line["grad_norm"]) for line in run] for run in runs)
    assert on == off and len(on) == 5


def test_unnamed_validation_data_is_the_holdout(job):
    config = job("llama3", "--training.holdout=0.5", "--validation.dataset=None")
    expected = by_hand(config, byte_ids(TEXTS)[len(byte_ids(TEXTS)) // 2 :])
    assert config.validation.dataset is None
    assert on_ranks(1, validate_at_start, config) == [pytest.approx(expected, rel=1e-5)]


def test_validation_has_a_format_of_its_own(job, tmp_path):
    words = f"--validation.dataset_path={tmp_path / 'a.jsonl'}", "--training.input_format=text"
    for more, texts in ([], TEXTS), (["--validation.input_format=text"], [jsonl(TEXTS).decode()]):
        config = job("llama3", *words, *more)
        expected = pytest.approx(by_hand(config, byte_ids(texts)), rel=1e-5)
        assert on_ranks(1, validate_at_start, config) == [expected]


def test_validating_on_nothing_is_refused(job):
    with pytest.raises(UserError, match="no text to validate on"):
        on_ranks(1, validate_at_start, job("llama3", "--training.holdout=0.001"))


def test_the_default_job_validates_on_a_part_that_it_holds_out():
    config = titanlite.load_config(None, [])
    assert config.validation.enable and config.validation.dataset == "holdout"
    assert config.training.holdout > 0
