"""Gradients whose bits do not depend on the layout, for `debug.layout_invariant`.

A term is one microbatch's gradient of one use of a weight, and has the same bits on whichever rank
computes it. It is taken before FSDP or autograd can add it to another. Its parts go to the ranks
that hold those shards, as they are, and each rank adds what it gets exactly.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from titanlite import torch_private
from titanlite.nn.decoder import Decoder
from titanlite.ops import exact_sums
from titanlite.parallel.exchange import start_all_to_all, wait
from titanlite.parallel.fsdp import is_under_fsdp
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local
from titanlite.transforms.wrap import wrap

EMBEDDING = "tok_embeddings.weight"
EXPERTS = ".moe.experts."


class GradientSums:
    """After `finish`, `squares` and `faults` have this rank's share, with a row for each name."""

    def __init__(self, world: World, names: list[str], terms: int, backend: str) -> None:
        """`names` are the trained weights of all stages. Each has that many `terms` in a step."""
        self.world, self.backend, self.terms = world, backend, terms
        self.rows = {name: row for row, name in enumerate(names)}
        self.weights: dict[str, Any] = {}
        self.reuses_embedding = False
        # Their hooks refer to this object, and Python cannot collect a cycle through such a hook.
        self.watched = WeakIdKeyDictionary()
        self.totals: dict[str, Tensor] = {}
        self.held: list[tuple[str, Tensor]] = []
        """The terms of the module whose backward is running."""
        self.in_flight: list[tuple[str, Tensor]] = []
        """Those of the module before, which travel meanwhile."""
        self.experts_in_flight: list[tuple[str, Tensor]] = []

    def watch(self, model: Decoder) -> None:
        """Take the gradients of the weights that FSDP will gather. Call this before FSDP."""
        users = {f"layers.{layer}.": block for layer, block in model.blocks.items()}
        users |= {f"{name}.": getattr(model, name) for name in ("tok_embeddings", "norm", "output")}
        for prefix, user in users.items():
            if user is not None:
                wrap(user, functools.partial(self._watching, prefix, user))
        self.reuses_embedding = model.config.reuses_embedding
        if self.reuses_embedding and model.output is not None:
            wrap(model.tok_embeddings, self._reused_table, "table")

    def stand_in(self, name: str, weight: Tensor) -> Tensor:
        """Return the weight for one use, whose gradient is then a term of its own."""
        if name not in self.rows or not torch.is_grad_enabled():
            return weight
        leaf = weight.detach().requires_grad_()
        leaf.register_post_accumulate_grad_hook(functools.partial(self._take_from, name))
        return leaf

    def start(self, stages: list[Decoder]) -> None:
        if not self.weights:
            named = (each for stage in stages for each in stage.named_parameters())
            self.weights = {name: weight for name, weight in named if name in self.rows}
        count, device = len(self.rows), self.world.device
        self.faults = torch.zeros(count, 2, device=device)
        self.squares = self.faults.new_zeros(
            count, len(exact_sums.SQUARE_PLACES), dtype=torch.int64
        )

    def take(self, name: str, term: Tensor) -> None:
        if _shards(self.weights[name].device_mesh) == 1:
            self._add(name, term.flatten())
        elif EXPERTS in name:
            # These come in a fixed order, and with one for each source there are too many to hold.
            self.experts_in_flight.append((name, self._start_sending(name, term)))
            self._add_arrived(self.experts_in_flight, leave=2)
        else:
            self.held.append((name, term))

    @torch.no_grad()
    def finish(self) -> None:
        """Leave the summed gradients on the weights."""
        self._send_held()
        self._add_arrived(self.experts_in_flight)
        self._add_arrived(self.in_flight)
        for name, weight in self.weights.items():
            assert weight.grad is None, f"FSDP has reduced a gradient of {name}"
            if (total := self.totals.pop(name, None)) is None:
                continue
            weight.grad = torch.empty_like(weight)
            if not len(total):
                continue
            for group in self._other_holders(name, weight):
                dist.all_reduce(total, group=group)
            shard = local(weight.grad).view(-1)
            on_device = torch.empty_like(total, dtype=shard.dtype) if weight.is_cpu else shard
            squares = exact_sums.read_total(total, on_device, self.backend)
            shard.copy_(on_device)  # This copies nothing if they are one tensor.
            if self.world.holds_first_copy(name, weight):
                self.squares[self.rows[name]] = squares

    def _watching(
        self, prefix: str, user: nn.Module, forward: Callable[..., Tensor], *args: Any
    ) -> Tensor:
        """FSDP keeps one parameter for each gathered weight, which exists from the first pass on."""
        for name, weight in user.named_parameters():
            if weight.requires_grad and weight not in self.watched and not is_under_fsdp(weight):
                take = functools.partial(self._take_from, prefix + name)
                weight.register_post_accumulate_grad_hook(take)
                self.watched[weight] = True
        out = forward(*args)
        if out.requires_grad:
            out.register_hook(self._start_backward)
        return out

    def _reused_table(self, table: Callable[[], Tensor]) -> Tensor:
        """A pipeline has the two uses on two ranks, so they are two terms on any layout."""
        return self.stand_in(EMBEDDING, table())

    @torch.no_grad()
    def _take_from(self, name: str, leaf: Any) -> None:
        if leaf.grad is not None:  # The hook also runs when a backward gives the weight nothing.
            term, leaf.grad = local(leaf.grad), None
            self.take(name, term)

    def _start_backward(self, _: Tensor) -> None:
        self._send_held()
        torch_private.after_backward(self._send_held)

    @torch.no_grad()
    def _send_held(self) -> None:
        """Send a module's terms by name: ranks may have reached its weights in different orders."""
        if not self.held:
            return
        self._add_arrived(self.in_flight)
        held, self.held = sorted(self.held, key=lambda each: each[0]), []
        self.in_flight = [(name, self._start_sending(name, term)) for name, term in held]

    def _start_sending(self, name: str, term: Tensor) -> Tensor:
        """Send each part of the term to the rank that holds that shard of the weight."""
        weight = self.weights[name]
        group, dim = self._mesh(weight).get_group("shard"), _sharded_dim(weight)
        ranks, length = group.size(), term.shape[dim]
        each, row = -(-length // ranks), term.numel() // length
        sent = [row * max(0, min(each, length - rank * each)) for rank in range(ranks)]
        assert sent[group.rank()] == local(weight).numel(), f"FSDP cuts {name} in another way"
        if dim:  # FSDP cuts such a dimension only into equal parts.
            term = term.unflatten(dim, (ranks, each)).movedim(dim, 0)
        received = [sent[group.rank()]] * ranks
        return start_all_to_all(term.flatten(), received, sent, group.group_name)

    def _add_arrived(self, in_flight: list[tuple[str, Tensor]], leave: int = 0) -> None:
        while len(in_flight) > leave:
            name, terms = in_flight.pop(0)
            self._add(name, wait(terms))

    def _add(self, name: str, terms: Tensor) -> None:
        size = local(self.weights[name]).numel()
        if name not in self.totals:
            self.totals[name] = terms.new_zeros(size, dtype=torch.int64)
        if size:
            total, faults = self.totals[name], self.faults[self.rows[name]]
            limit = exact_sums.term_limit(self.terms)
            exact_sums.add_terms(total, terms.view(-1, size), limit, faults, self.backend)

    def _mesh(self, weight: DTensor) -> DeviceMesh:
        """DTensor's caches can give a weight the equal mesh of an earlier job, whose groups are gone."""
        world, ranks = self.world, _shards(weight.device_mesh)
        meshes = world.whole_fsdp_mesh, world.fsdp_mesh, world.expert_fsdp_mesh
        return next(mesh for mesh in meshes if _shards(mesh) == ranks)

    def _other_holders(self, name: str, weight: DTensor) -> Iterator[Any]:
        """Yield the groups whose ranks hold the same shard, and have each summed other terms."""
        world = self.world
        if world.layout.replicate > 1:
            yield self._mesh(weight).get_group("replicate")
        if world.tensor_mesh is not None and world.is_whole_in_tensor_group(weight):
            yield world.tensor_mesh.get_group()
        if name == EMBEDDING and self.reuses_embedding and world.layout.pipeline > 1:
            yield world.pipeline_ends


def _shards(mesh: Any) -> int:
    return mesh.size(mesh.mesh_dim_names.index("shard"))


def _sharded_dim(weight: Any) -> int:
    return weight.placements[weight.device_mesh.mesh_dim_names.index("shard")].dim
