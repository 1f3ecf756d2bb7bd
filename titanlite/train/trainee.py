"""A model ready to train: built on the meta device, sharded, and only then given weights."""

from dataclasses import dataclass
from typing import Any

import torch

from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import initialize
from titanlite.nn.lora import add_adapters, is_adapter
from titanlite.nn.router import Balancing
from titanlite.ops.kernels import Kernels
from titanlite.parallel.apply import Rehearsal, Runner, apply
from titanlite.parallel.shards import locate
from titanlite.parallel.world import World
from titanlite.train.guard import Guard
from titanlite.train.optimizer import Adam
from titanlite.train.replay import DispatchChoice
from titanlite.train.selection import select_kernels

DEFAULT_BALANCING = 1e-3


@dataclass(frozen=True)
class Trainee:
    model: Decoder
    """This rank's modules, under their names in the whole model."""
    runner: Runner
    optimizer: Adam
    world: World
    kernels: Kernels
    names: list[str]
    """Of all trained parameters, in an order that every rank shares."""
    max_norm: float
    fingerprints: bool
    guard: Guard
    dispatch: DispatchChoice

    def counters(self) -> dict[str, Any]:
        """What steers later steps, besides the tensors and the position in the data."""
        guard = {"norms": self.guard.norms, "skips_in_a_row": self.guard.skips_in_a_row}
        return {
            "optimizer_updates": self.optimizer.updates,
            "guard": guard,
            "exact_steps_left": self.dispatch.exact_steps_left,
        }

    def restore_counters(self, state: dict[str, Any]) -> None:
        self.optimizer.updates = state["optimizer_updates"]
        self.dispatch.exact_steps_left = state.get("exact_steps_left", 0)
        self.guard.norms, self.guard.skips_in_a_row = (
            state["guard"]["norms"],
            state["guard"]["skips_in_a_row"],
        )


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    # Many CPUs have no bf16 instructions, and run it up to 100 times slower than fp32. Nor have
    # the cards before sm_80, on which PyTorch refuses some of its matmuls.
    old_card = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    default = config.training.dtype if device.type == "cpu" or old_card else "bfloat16"
    if old_card and (config.training.mixed_precision_param or default) == "bfloat16":
        raise UserError(
            "this card has no bfloat16. Remove training.dtype and training.mixed_precision_param."
        )
    return getattr(torch, config.training.mixed_precision_param or default)


def balancing(config: Config) -> Balancing:
    """By default a model balances its load in the way that its Hugging Face class can hold."""
    family, shape = resolve(config.model)
    by_bias, moe = family.has_balancing_bias(shape), config.moe
    default = 0.0 if config.lora.rank else DEFAULT_BALANCING  # A frozen router is left as it is.
    return Balancing(
        default * by_bias if moe.bias_update_rate is None else moe.bias_update_rate,
        default * (not by_bias) if moe.aux_loss_coeff is None else moe.aux_loss_coeff,
        moe.z_loss_coeff,
        config.debug.moe_force_load_balance,
    )


def build_trainee(
    config: Config,
    world: World,
    initialise: bool = True,
    rehearsal: Rehearsal | None = None,
    compile_is_optional: bool = False,
) -> Trainee:
    device = world.device
    dtype = compute_dtype(config, device)
    offload = config.training.enable_cpu_offload and device.type == "cuda"
    shape = resolve(config.model)[1]
    kernels = rehearsal.kernels if rehearsal else select_kernels(config, shape, world, dtype)
    with torch.device("meta"):
        model = Decoder(shape, balancing(config))
    master = getattr(torch, config.training.dtype)
    # Frozen weights need no master copy.
    model.cast_parameters(dtype if config.lora.rank else master)
    if config.lora.rank:
        add_adapters(model, config.lora, master)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    runner = apply(model, config, world, dtype, offload, rehearsal, compile_is_optional)
    for stage in runner.stages:
        stage.to_empty(device="cpu" if offload else device)
    for router in model.routers.values():
        router.expert_bias = router.expert_bias.to(device)
    if not rehearsal:
        # Without `initialise` the caller loads the weights, and only new adapters are left to fill.
        initialize(
            model, config.debug.seed, device, locate, lambda name: initialise or is_adapter(name)
        )
    return Trainee(
        model,
        runner,
        Adam(model, config.optimizer),
        world,
        kernels,
        names,
        config.training.max_norm,
        config.debug.deterministic,
        Guard(config.training),
        DispatchChoice(config.parallelism.expert_dispatch == "exact" and world.layout.expert > 1),
    )
