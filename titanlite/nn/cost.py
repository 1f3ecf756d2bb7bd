"""Parameters and FLOPs, counted from the model itself."""

from dataclasses import dataclass

from torch import nn

from titanlite.nn.block import Block
from titanlite.nn.config import ModelConfig
from titanlite.nn.decoder import meta_decoder
from titanlite.nn.roles import Role, parameter_roles


@dataclass(frozen=True)
class Cost:
    """FLOPs are those of one token's forward and backward, by torchtitan's convention.

    That is 6 for each matmul weight that the token uses, and what each mixer adds. Recomputation
    counts nothing.
    """

    parameters: int
    active_parameters: int
    layer_parameters: tuple[int, ...]
    layer_flops: tuple[int, ...]
    embedding_parameters: int
    mtp_layers: int
    """They are the last of the layers, and each uses the output layer too."""

    @property
    def output_flops(self) -> int:
        return 6 * self.embedding_parameters * (1 + self.mtp_layers)

    @property
    def flops_per_token(self) -> int:
        return sum(self.layer_flops) + self.output_flops


def cost(config: ModelConfig, seq_len: int) -> Cost:
    model = meta_decoder(config)
    blocks = list(model.blocks.values())
    idle = sum(_size(block) - sum(_active_sizes(block).values()) for block in blocks)
    return Cost(
        parameters=_size(model),
        active_parameters=_size(model) - idle,
        layer_parameters=tuple(map(_size, blocks)),
        layer_flops=tuple(_flops(block, seq_len) for block in blocks),
        embedding_parameters=config.vocab_size * config.dim,
        mtp_layers=config.mtp_layers,
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _active_sizes(block: Block) -> dict[str, int]:
    """Count the elements of each parameter that one token uses."""
    sizes = {name: parameter.numel() for name, parameter in block.named_parameters()}
    if block.is_moe:
        router = block.moe.router.config
        for name, _ in block.moe.experts.named_parameters("moe.experts"):
            sizes[name] = sizes[name] // router.num_experts * router.top_k
    return sizes


def _flops(block: Block, seq_len: int) -> int:
    sizes, roles = _active_sizes(block), parameter_roles(block)
    weights = sum(size for name, size in sizes.items() if roles[name] not in (Role.NORM, Role.BIAS))
    return 6 * weights + block.attention.flops_per_token(seq_len)
