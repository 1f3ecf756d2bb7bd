"""The rows that a run's steps are really given."""

from unittest import mock

import torch

from tests.support.ranks import on_ranks
from tests.support.saves import attempt
from titanlite.train import loop


def _watched(words, stop_in):
    with mock.patch.object(loop, "train_step", wraps=loop.train_step) as step:
        said = attempt(words, stop_in=stop_in)
    assert said.status == 0, said.err
    batches = [call.args[1] for call in step.call_args_list]
    return {b.step: torch.cat([m.tokens for m in b.microbatches]).tolist() for b in batches}


def rows_by_step(words, ranks=1, stop_in=None):
    each = on_ranks(ranks, _watched, words, stop_in) if ranks > 1 else [_watched(words, stop_in)]
    return {step: [row for rank in each for row in rank[step]] for step in each[0]}
