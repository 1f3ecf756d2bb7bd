"""Why a job's step cannot be a CUDA graph. A graph repeats its launches, and no Python."""

from titanlite.train.job import Job


def graph_obstacle(job: Job) -> str | None:
    config, layout = job.config, job.layout
    reads_offsets = (
        job.kernels.experts.startswith("grouped") and not job.target.has_native_grouped_mm
    )
    obstacles = {
        "it has no GPU": not job.target.is_gpu,
        "a pipeline's schedule runs on the host": layout.pipeline > 1,
        "training.enable_cpu_offload waits for its copies": job.offloads,
        "training.callbacks could change values that a graph has frozen": config.training.callbacks,
        "debug.layout_invariant seeds each block on the host": config.debug.layout_invariant,
        'parallelism.expert_dispatch = "exact" reads the host in every layer': (
            layout.expert > 1 and config.parallelism.expert_dispatch == "exact"
        ),
        f"the experts' kernel {job.kernels.experts} reads the host on this card, or in this dtype": (
            bool(job.model.moe_layers) and reads_offsets
        ),
    }
    return next((why for why, holds in obstacles.items() if holds), None)
