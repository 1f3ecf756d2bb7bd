"""QK-clip (Kimi K2, arXiv:2507.20534): a head whose logits passed a limit has its weights shrunk.

Fast kernels give no largest logit, so the largest log-sum-exp stands for it.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.errors import UserError
from titanlite.nn.block import Block
from titanlite.nn.context import ATTENTION_PEAK, Outputs
from titanlite.nn.decoder import Decoder
from titanlite.nn.sharding import declared
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import locate


def check_qk_clip(model: Decoder) -> None:
    """Call this on the whole model, with its frozen weights marked."""
    if not _attending(model):
        raise UserError(
            "optimizer.qk_clip would do nothing, since no layer has attention. Remove it."
        )
    for layer, block in _attending(model).items():
        mixer = block.config.mixer
        if mixer.qk_norm and not mixer.kv_lora_rank:
            raise UserError(
                "optimizer.qk_clip would do nothing, since model.args.qk_norm undoes any scale of "
                "the weights. That bounds the logits already, so remove optimizer.qk_clip."
            )
        if not declared(type(block.attention), "logit_powers"):
            raise UserError(
                f"optimizer.qk_clip is set, and the mixer {mixer.kind!r} of layer {layer} defines no "
                "logit_powers. Remove the setting, or see docs/extending.md."
            )
    if not any(_scaled_weights(model)):
        raise UserError("optimizer.qk_clip changes only weights that are frozen. Remove it.")


class QkClip:
    def __init__(self, model: Decoder, world: World, limit: float) -> None:
        self.model, self.world, self.limit = model, world, limit
        self.weights = [
            (layer, weight, torch.tensor(powers, dtype=torch.float64, device=world.device))
            for layer, weight, powers in _scaled_weights(model)
        ]
        for block in _attending(model).values():
            block.attention.get_submodule("attend").reports_peaks = True  # type: ignore[assignment]

    @torch.no_grad()
    def take_peaks(self, outputs: Sequence[Outputs]) -> Tensor:
        """Return the whole step's [layers, heads], on every rank. `outputs` are the microbatches'."""
        world, config, layers = self.world, self.model.config, _attending(self.model)
        mine = {}
        if keys := [f"{layer}/{ATTENTION_PEAK}" for layer in layers]:
            found = torch.stack([each.stats[key] for each in outputs for key in keys])
            mine = dict(zip(layers, found.view(len(outputs), len(keys), -1).amax(0), strict=True))
        heads = config.n_heads // world.layout.sequence
        absent = torch.full((heads,), -torch.inf, device=world.device)
        # Tensor parallelism splits the heads first, and context parallelism splits its parts.
        context_rank, tensor_rank = divmod(world.sequence_rank, world.layout.tensor)
        shape = config.n_blocks, world.layout.tensor, world.layout.context, len(absent)
        peaks = absent.new_full(shape, -torch.inf, dtype=torch.float64)
        of_layers = [mine.get(layer, absent) for layer in range(config.n_blocks)]
        peaks[:, tensor_rank, context_rank] = torch.stack(of_layers)
        if world.layout.ranks > 1:
            dist.all_reduce(peaks, dist.ReduceOp.MAX)
        return peaks.flatten(1)

    @torch.no_grad()
    def apply(self, peaks: Tensor) -> None:
        factors = (peaks / self.limit).clamp(min=1).reciprocal()
        for layer, weight, powers in self.weights:
            shard, region = locate(weight)
            rows = factors[layer, :, None].pow(powers).flatten()[region[0]]
            shard.mul_(rows.to(shard).view(-1, *[1] * (shard.dim() - 1)))


def _attending(model: Decoder) -> dict[int, Block]:
    return {n: block for n, block in model.blocks.items() if block.attention.op == "attention"}


def _scaled_weights(model: Decoder) -> Iterator[tuple[int, Tensor, list[float]]]:
    """Yield each weight and bias with its layer and its powers. Frozen ones stay as they are."""
    for layer, block in model.blocks.items():
        for name, powers in block.attention.logit_powers().items():
            for weight in block.attention.get_submodule(name).parameters():
                if weight.requires_grad:
                    yield layer, weight, powers
