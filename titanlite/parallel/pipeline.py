"""Pipeline parallelism: the layers are cut into stages, and microbatches flow through them."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from titanlite.nn.context import Inputs
from titanlite.nn.cost import Cost
from titanlite.nn.decoder import Decoder
from titanlite.parallel.layout import Batching, Layout
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local
from titanlite.transforms.wrap import wrap

FLOPS_PER_BYTE = 300  # An H100 computes this much in the time that it takes to move a byte.


def balance(cost: Cost, tokens: int, stages: int) -> list[range]:
    """Cut the layers, at least one a stage, so that the costliest stage costs least.

    `tokens` is the size of a microbatch on one rank. Multi-token prediction goes to the last stage.
    """
    layers = len(cost.layer_flops) - cost.mtp_layers
    costs = list(cost.layer_flops[:layers])
    # The embedding has no FLOPs. It costs the time to write its fp32 gradient in each microbatch.
    costs[0] += 4 * cost.embedding_parameters * FLOPS_PER_BYTE // tokens
    costs[-1] += cost.output_flops + sum(cost.layer_flops[layers:])
    before = [0, *itertools.accumulate(costs)]
    # With the first n layers in the stages so far, best[n] has their costs, highest first, and the cuts.
    best: dict[int, tuple[list[int], list[int]]] = {0: ([], [0])}
    for _ in range(stages):
        best = {
            end: min(
                (sorted([*worst, before[end] - before[start]], reverse=True), [*cuts, end])
                for start, (worst, cuts) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(costs) + 1)
        }
    *starts, _ = best[layers][1]
    return [range(a, b) for a, b in itertools.pairwise([*starts, len(cost.layer_flops)])]


def split_stages(
    model: Decoder, cuts: Sequence[range], layout: Layout, rank: int
) -> dict[int, Decoder]:
    """Drop what other ranks hold from `model`, and return its stages, which share its modules."""
    last = len(cuts) - 1

    def keep(decoder: Decoder, stages: Sequence[int]) -> Decoder:
        decoder.layers = nn.ModuleDict(
            {str(i): decoder.layers[str(i)] for s in stages for i in cuts[s]}
        )
        needed = {
            "tok_embeddings": 0 in stages or (last in stages and model.config.reuses_embedding),
            "norm": last in stages,
            "output": last in stages,
        }
        for name in (name for name, is_needed in needed.items() if not is_needed):
            setattr(decoder, name, None)
        return decoder

    mine = range(rank, len(cuts), layout.pipeline)
    blocks = {id(module): module for module in (*model.children(), *model.layers.children())}
    stages = {stage: keep(copy.deepcopy(model, dict(blocks)), [stage]) for stage in mine}
    keep(model, mine)
    return stages


class Pipeline:
    """Runs this rank's stages. The last one's output is already the weighted loss."""

    def __init__(
        self,
        stages: dict[int, Decoder],
        world: World,
        batching: Batching,
        seq_len: int,
        dtype: torch.dtype,
        offloads: bool,
    ) -> None:
        assert world.pipeline_mesh is not None
        self.stages, self.world, self.dtype = stages, world, dtype
        self.group, self.last = world.pipeline_mesh.get_group(), world.layout.stages - 1
        self.round: Sequence[Inputs] = ()
        self.is_last_round = True
        self.dim = next(iter(stages.values())).config.dim
        self.set_shapes(batching, seq_len)
        # NCCL must have its communicator before the first batch of sends, which not all ranks join.
        dist.all_reduce(torch.zeros(1, device=world.device), group=self.group)
        for module in stages.values():
            module.register_forward_pre_hook(self._look_up, prepend=True, with_kwargs=True)
            if not offloads:  # What waited for the replicas' sum would stay on the card.
                wrap(module, functools.partial(self._reduce, module), "set_requires_gradient_sync")

    def set_shapes(self, batching: Batching, seq_len: int) -> None:
        """A schedule has buffers for one size of microbatch, and one number of them."""
        self.per_round = batching.per_round
        own = batching.microbatch, seq_len // self.world.layout.sequence
        tokens = torch.empty(own, dtype=torch.int64, device="meta")
        hidden = torch.empty(*own, self.dim, dtype=self.dtype, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        # With the shapes given, the library runs no extra pass to find them.
        parts: list[Any] = [
            PipelineStage(
                module, stage, self.last + 1, self.world.device,
                input_args=hidden if stage else tokens,
                output_args=loss if stage == self.last else hidden, group=self.group,
            )
            for stage, module in self.stages.items()
        ]  # fmt: skip
        options: Any = {"loss_fn": lambda loss, target: loss, "scale_grads": False}
        self.schedule = (
            Schedule1F1B(parts[0], self.per_round, **options)
            if len(parts) == 1
            else ScheduleInterleaved1F1B(parts, self.per_round, **options)
        )

    def _reduce(self, module: Any, set_sync: Callable[[bool], None], reduces: bool) -> None:
        """The library reduces after each round. The sum over replicas can wait for the last."""
        set_sync(reduces)
        module.set_requires_all_reduce(reduces and self.is_last_round)

    def _look_up(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """The library can only cut tensors by rows, so it is given each microbatch's number."""
        self.world.forwards += 1
        if "number" not in kwargs:
            return None
        _tokens, labels, context = self.round[int(kwargs["number"][0])]
        return (args[0], labels, context), {}

    def train(self, microbatches: Sequence[Inputs]) -> Tensor:
        losses = [torch.zeros((), device=self.world.device)]
        numbers = torch.arange(self.per_round, device="cpu")
        for start in range(0, len(microbatches), self.per_round):
            self.round = microbatches[start : start + self.per_round]
            self.is_last_round = start + self.per_round >= len(microbatches)
            tokens = [torch.cat([each.tokens for each in self.round])] if 0 in self.stages else []
            found: list[Tensor] = []
            self.schedule.step(
                *tokens, number=numbers, target=numbers, losses=found, return_outputs=False
            )
            losses += [loss.detach() for loss in found]
        self.round = ()
        self._sum_embedding_gradient()
        return torch.stack(losses).double().sum()

    def evaluate(self, inputs: Inputs) -> Tensor:
        """Run one microbatch of any shape through the stages in turn."""
        tokens, labels, context = inputs
        ranks, loss = self.world.layout.pipeline, torch.zeros((), device=self.world.device)
        for stage, module in self.stages.items():
            x = tokens
            if stage > 0:
                x = tokens.new_empty(*tokens.shape, self.dim, dtype=self.dtype)
                dist.recv(x, group=self.group, group_src=(stage - 1) % ranks)
            x = module(x, labels, context)
            if stage < self.last:
                dist.send(x.contiguous(), group=self.group, group_dst=(stage + 1) % ranks)
            else:
                loss = x
        return loss

    @torch.no_grad()
    def _sum_embedding_gradient(self) -> None:
        """The first and last stage each hold an embedding that is used again, and must update it alike."""
        for stage, module in self.stages.items():
            if (
                stage in (0, self.last)
                and module.config.reuses_embedding
                and module.tok_embeddings.weight.grad is not None
            ):
                dist.all_reduce(
                    local(module.tok_embeddings.weight.grad), group=self.world.pipeline_ends
                )
