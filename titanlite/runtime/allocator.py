"""How PyTorch's CUDA allocator is set up, how often it waits, and how to give it room."""

import os

import torch

from titanlite import torch_private
from titanlite.config.schema import Config

VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
EXPANDABLE = "expandable_segments:True"


def settings() -> str:
    """Return what the environment, or a call in the user's program, has set. It may be empty."""
    return torch_private.allocator_settings()


def prefer_expandable_segments() -> None:
    """Use expandable segments, unless the user has configured the allocator.

    Fixed segments fragment, and a full card then frees and reallocates them in every step.
    """
    if set(VARIABLES).isdisjoint(os.environ) and not settings():
        torch_private.set_allocator_settings(EXPANDABLE)


def waits_so_far(device: torch.device) -> int:
    """Count the times that the card was full, so that the allocator waited for it and freed its cache."""
    if device.type != "cuda":
        return 0
    return torch.cuda.memory_stats_as_nested_dict(device)["num_alloc_retries"]


def ways_to_use_less(config: Config, device: torch.device) -> str:
    """List the changes that would lower this job's memory, a line each."""
    training, parallelism = config.training, config.parallelism
    fixed_segments = device.type == "cuda" and EXPANDABLE not in settings().replace(" ", "")
    recomputes_all = config.activation_checkpoint.mode == "full"
    keeps_gathered = parallelism.fsdp_reshard_after_forward == "never"
    replicated = parallelism.data_parallel_replicate_degree > 1
    is_invariant = config.debug.layout_invariant
    other_bits = " (this changes the bits)" if is_invariant else ""
    key, rows = "training.local_batch_size", training.local_batch_size
    if is_invariant and parallelism.pipeline_parallel_degree > 1:
        key = "parallelism.pipeline_parallel_microbatch_size"
        rows = parallelism.pipeline_parallel_microbatch_size
    may_compile = config.compile.enable is not False and not is_invariant
    advice = {
        f"add {EXPANDABLE} to {' or '.join(VARIABLES)}, or unset them": fixed_segments,
        f"lower {key} from {rows}, and set training.global_batch_size to keep the step's size"
        f"{other_bits}": rows > 1,
        "lower the local_batch_size of the entry of training.phases that had begun": bool(
            training.phases
        ),
        'recompute more, up to activation_checkpoint.mode = "full"': not recomputes_all,
        'set parallelism.fsdp_reshard_after_forward = "default"': keeps_gathered,
        "lower parallelism.data_parallel_replicate_degree": replicated,
        "try --compile.no-enable, since compiled blocks keep more under tensor parallelism": (
            parallelism.tensor_parallel_degree > 1 and may_compile
        ),
        f"lower training.workspace_mib, or training.seq_len from {training.seq_len}{other_bits}": True,
        "use more GPUs, or training.enable_cpu_offload": not is_invariant,
        "use more GPUs, and set training.global_batch_size to keep the step's size": is_invariant,
        f"set training.enable_cpu_offload{other_bits}": is_invariant,
    }
    return "\n".join(f"- {line}" for line, applies in advice.items() if applies)
