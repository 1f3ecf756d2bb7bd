"""Which of the whole model's parameters a job trains, and in which groups."""

from typing import NamedTuple

import torch

from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.nn.config import ModelConfig
from titanlite.nn.decoder import Decoder, meta_decoder
from titanlite.nn.mtp import MtpBlock
from titanlite.nn.roles import parameter_roles
from titanlite.optim import groups
from titanlite.optim.muon import is_for_muon
from titanlite.optim.qk_clip import check_qk_clip
from titanlite.transforms.lora import add_adapters


class TrainedSizes(NamedTuple):
    parameters: int
    by_muon: int


def freeze(model: Decoder, config: Config) -> None:
    _freeze_unweighted_mtp(model, config)
    groups.freeze(model, config.optimizer)


def before_groups(model_config: ModelConfig, config: Config) -> Decoder:
    """Return the model on the meta device, with all frozen but what its groups freeze."""
    model = meta_decoder(model_config)
    if config.lora.rank:
        add_adapters(model, config.lora, torch.float32)
    _freeze_unweighted_mtp(model, config)
    return model


def trained_sizes(model_config: ModelConfig, config: Config) -> TrainedSizes:
    model = before_groups(model_config, config)
    groups.freeze(model, config.optimizer)
    roles, has_muon = parameter_roles(model), config.optimizer.name == "Muon"
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    by_muon = [p for name, p in trained.items() if has_muon and is_for_muon(roles[name], p)]
    return TrainedSizes(sum(p.numel() for p in trained.values()), sum(p.numel() for p in by_muon))


def check_trained(model_config: ModelConfig, config: Config) -> None:
    if not (config.optimizer.groups or config.optimizer.qk_clip or model_config.mtp_layers):
        return
    model = before_groups(model_config, config)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            "lora.targets are all in layers that training.mtp_loss_coeff = 0 freezes. Change one."
        )
    groups.check_groups(model, config.optimizer)
    groups.freeze(model, config.optimizer)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("optimizer.groups freezes every parameter. Give one group an lr_scale.")
    if config.optimizer.qk_clip:
        check_qk_clip(model)


def _freeze_unweighted_mtp(model: Decoder, config: Config) -> None:
    for block in model.blocks.values():
        if isinstance(block, MtpBlock) and not config.training.mtp_loss_coeff:
            block.requires_grad_(False)
