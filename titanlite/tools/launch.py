"""One rank's whole job: check that it can work, join the other ranks, and train."""

import contextlib
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.errors import RunFailure, UserError
from titanlite.models import resolve
from titanlite.nn.cost import cost
from titanlite.ops.compiler import check_compiler
from titanlite.parallel.agreement import check_agreement
from titanlite.parallel.layout import Layout, plan_batching, plan_layout
from titanlite.parallel.world import Place, World, process_group
from titanlite.tools.generate import Sampling, generate
from titanlite.train.device import GIB, determinism, total_memory
from titanlite.train.loop import train
from titanlite.train.records import run_folder, versions
from titanlite.train.stopping import die_with_launcher

SAMPLE_TOKENS = 200


def launch(config: Config) -> Path:
    place = Place.from_environment()
    die_with_launcher()
    with determinism(config.debug), _explaining_memory(config):
        layout = check(config, place)
        with process_group(place, config.comm):
            check_agreement(keys.flatten({"version": versions(), **config.model_dump()}))
            complete = train(config, World(layout, place.device))
    saved = config.checkpoint.enable and not config.checkpoint.load_only
    if complete and saved and config.job.sample_prompt and place.rank == 0:
        _show_sample(run_folder(config), config.job.sample_prompt, config.debug.seed)
    return run_folder(config)


def _show_sample(folder: Path, prompt: str, seed: int) -> None:
    print(f"\nA sample:\n\n{prompt}", end="")
    generate(str(folder), prompt, SAMPLE_TOKENS, Sampling(temperature=0.6, seed=seed))
    script = Path(sys.executable).with_name("titanlite")
    program = f"{shlex.quote(sys.executable)} -m titanlite"
    if script.exists():
        program = (
            "titanlite" if shutil.which("titanlite") == str(script) else shlex.quote(str(script))
        )
    run = shlex.quote(str(folder))
    print(
        f"\nTry next:\n  {program} generate {run} --prompt {shlex.quote(prompt)}\n"
        f"  {program} eval {run} YOUR_TEXT.txt\n  {program} export {run} "
        f"{shlex.quote(str(folder / 'hf'))}"
    )


@contextlib.contextmanager
def _explaining_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(
            error, torch.OutOfMemoryError | MemoryError
        ) and "allocate memory" not in str(error):
            raise
        training = config.training
        advice = {
            f"lower training.local_batch_size from {training.local_batch_size}, and set "
            "training.global_batch_size to keep the step's size": training.local_batch_size > 1,
            'set activation_checkpoint.mode = "full"': config.activation_checkpoint.mode != "full",
            'set parallelism.fsdp_reshard_after_forward = "default"': config.parallelism.fsdp_reshard_after_forward
            == "never",
            "lower parallelism.data_parallel_replicate_degree": config.parallelism.data_parallel_replicate_degree
            > 1,
            f"lower training.workspace_mib, or training.seq_len from {training.seq_len}": True,
            "use more GPUs, or training.enable_cpu_offload": True,
        }
        lines = [f"- {line}" for line, applies in advice.items() if applies]
        first = ". ".join(str(error).split(". ")[:2])[:200]
        raise RunFailure("\n".join([f"out of memory ({first}). To use less:", *lines])) from None


def check(config: Config, place: Place) -> Layout:
    """Refuse a job that cannot run, before it allocates anything or waits for another rank."""
    shape = resolve(config.model)[1]
    layout = plan_layout(config, shape, place.ranks)
    plan_batching(config, layout)

    if config.compile.enable:
        check_compiler(config.compile.backend, place.device, "compile.enable")
    parameters = cost(shape, config.training.seq_len).parameters
    needed = (
        parameters
        * 4
        * (4 if config.training.dtype == "float32" else 2)
        / (layout.ranks / layout.replicate)
    )
    device = place.device
    if device.type == "cuda" and not config.training.enable_cpu_offload:
        available, where = total_memory(device), "each GPU has"
    else:
        available = total_memory(torch.device("cpu")) // place.local_ranks
        where = "this machine's memory gives each rank"
    if needed > available:
        raise UserError(
            f"{config.model.name} {config.model.flavor} does not fit. Its {parameters:,} parameters "
            f"need {needed / GIB:,.1f} GiB a rank on {place.ranks} for weights, gradients and "
            f"optimizer state alone, and {where} {available / GIB:,.1f} GiB.\n"
            "Use more GPUs, a smaller model.flavor, or fewer model.args.n_layers."
        )
    return layout
