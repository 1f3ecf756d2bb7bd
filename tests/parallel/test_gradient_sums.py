import gc
import weakref

from tests.support.invariant import MODE, words
from tests.support.jobs import make_state, random_batch
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.train.step import train_step


def weights_outlive_their_job():
    config = load_config(None, words("llama3", "", MODE, "--training.global_batch_size=2"))
    state = make_state(config)
    train_step(state, random_batch(config, state.world, 1), 1e-3, {})
    weight = weakref.ref(state.model.norm.weight)
    del state
    gc.collect()
    return weight() is not None


def test_a_finished_job_frees_its_weights():
    assert on_ranks(1, weights_outlive_their_job) == [False]
