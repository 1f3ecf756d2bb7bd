"""`moe.aux_loss_scope = "global_batch"`: the routers balance by the load of the step before.

That load has come with the step's statistics, so no layer waits for a sum over the ranks.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from titanlite.nn.decoder import Decoder


class BatchLoad:
    """It starts even, so the first step's loss is a constant."""

    def __init__(self, model: Decoder, device: torch.device, enabled: bool) -> None:
        self.loads: dict[int, Tensor] = {}
        for layer, router in model.routers.items() if enabled else ():
            self.loads[layer] = router.last_load = torch.ones(
                model.config.num_experts, device=device
            )

    def observe(self, counts: Mapping[int, Tensor]) -> None:
        for layer, load in self.loads.items():
            torch.div(counts[layer], counts[layer].mean(), out=load)

    def state_dict(self) -> dict[str, Any]:
        """They are values and not tensors, so that a run can take this up when it resumes."""
        return {f"batch_load.{layer}": load.tolist() for layer, load in self.loads.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for layer, load in self.loads.items():
            load.copy_(torch.tensor(state[f"batch_load.{layer}"]))
