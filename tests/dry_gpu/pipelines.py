"""Lets a pipeline start without values, where its stages' vote on their shapes would read as zero."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.distributed.pipelining import PipelineStage

VOTE = "_warmup_backward_result"  # PyTorch 2.11 has no vote.


@contextlib.contextmanager
def shapes_are_given() -> Iterator[None]:
    def unanimous(*_: Any, **__: Any) -> torch.Tensor:
        return torch.ones(1, dtype=torch.int32)

    with mock.patch.object(PipelineStage, VOTE, unanimous, create=True):
        yield
