"""One rank's whole job: check that it can work, join the other ranks, and train."""

from pathlib import Path

from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.cost import cost
from titanlite.parallel.layout import Layout, plan_batching, plan_layout
from titanlite.parallel.world import Place, World, process_group
from titanlite.train.device import GIB, determinism, total_memory
from titanlite.train.loop import train


def launch(config: Config) -> Path:
    place = Place.from_environment()
    with determinism(config.debug):
        layout = check(config, place)
        with process_group(place, config.comm):
            train(config, World(layout, place.device))
    return Path(config.job.dump_folder).expanduser()


def check(config: Config, place: Place) -> Layout:
    """Refuse a job that cannot run, before it allocates anything or waits for another rank."""
    shape = resolve(config.model)[1]
    layout = plan_layout(config.parallelism, shape, place.ranks)
    plan_batching(config.training, layout)

    parameters = cost(shape, config.training.seq_len).parameters
    needed = parameters * 4 * (4 if config.training.dtype == "float32" else 2) / layout.shard
    device = place.device
    if device.type == "cuda" and not config.training.enable_cpu_offload:
        available, where = total_memory(device), "each GPU has"
    else:
        available = total_memory(type(device)("cpu")) // place.local_ranks
        where = "this machine's memory gives each rank"
    if needed > available:
        raise UserError(
            f"{config.model.name} {config.model.flavor} does not fit. Its {parameters:,} parameters "
            f"need {needed / GIB:,.1f} GiB a rank on {place.ranks} for weights, gradients and "
            f"optimizer state alone, and {where} {available / GIB:,.1f} GiB.\n"
            "Use more GPUs, a smaller model.flavor, or fewer model.args.n_layers."
        )
    return layout
