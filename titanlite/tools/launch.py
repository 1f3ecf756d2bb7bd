"""One rank's whole job: check that it can work, join the other ranks, and train."""

import logging
import shlex
import shutil
import sys
from pathlib import Path

import torch

from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.errors import RunFailure
from titanlite.models import resolve
from titanlite.ops.compiler import check_compiler
from titanlite.parallel.agreement import check_agreement
from titanlite.parallel.layout import Layout, plan_batching, plan_layout
from titanlite.parallel.world import Place, World, process_group
from titanlite.tools.generate import Sampling, generate
from titanlite.tools.plan.cards import CARDS
from titanlite.tools.plan.startup import REMEDY, check_state_fits, check_step_fits
from titanlite.tools.torchrun import number
from titanlite.train import allocator
from titanlite.train.device import determinism
from titanlite.train.loop import train
from titanlite.train.records import run_folder, versions
from titanlite.train.stopping import die_with_launcher

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 200


def launch(config: Config) -> Path:
    place = Place.from_environment()
    if config.comm.mode == "fake_backend":
        if place.rank == 0:
            _dry_run(config, place)
        return run_folder(config)
    die_with_launcher()
    with determinism(config.debug):
        layout = check(config, place)
        with process_group(place, config.comm):
            if place.device.type == "cuda":
                allocator.prefer_expandable_segments()
            check_agreement(keys.flatten({"version": versions(), **config.model_dump()}))
            complete = _train_within_memory(config, World(layout, place.device), place)
    saved = config.checkpoint.enable and not config.checkpoint.load_only
    if complete and saved and config.job.sample_prompt and place.rank == 0:
        _show_sample(run_folder(config), config.job.sample_prompt, config.debug.seed)
    return run_folder(config)


def _dry_run(config: Config, place: Place) -> None:
    """Plan for the GPUs that NGPU and NNODES ask for, of the kind that is here if it is known."""
    from titanlite.tools.plan.command import plan_command

    asked = number("NGPU", torch.cuda.device_count() or 1, least=1) * number("NNODES", 1, least=1)
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    here = name.lower().replace(" ", "")
    card = next((card for name, card in CARDS.items() if name in here), CARDS["h100"])
    plan_command(
        config, place.ranks if place.ranks > 1 else asked, card, searching=False, as_json=False
    )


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


def _train_within_memory(config: Config, world: World, place: Place) -> bool:
    """Refuses a job that is planned not to fit, and says what to change if memory runs out."""
    planned = None

    def check_fit(resolved: Config) -> Config:
        nonlocal planned
        by_default = config.compile.enable is None and resolved.compile.enable
        may_be_eager = by_default and world.device.type == "cuda"
        asked = keys.updated(resolved, {"compile.enable": None}) if may_be_eager else resolved
        planned = world.on_first(lambda: check_step_fits(asked, world.layout, place))
        if may_be_eager and planned and not planned.compiled:
            log.warning(
                "This job runs eagerly, which is slower. Compiled, it is planned to fail or not "
                "to fit. `titanlite plan` with --compile.enable shows which."
            )
            return keys.updated(resolved, {"compile.enable": False})
        return resolved

    try:
        return train(config, world, check_fit)
    except (RuntimeError, MemoryError) as error:
        out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not out_of_memory and "allocate memory" not in str(error):
            raise
        lines = [allocator.ways_to_use_less(config, world.device)]
        lines += [f"The plan was as follows. {planned.account}", REMEDY] if planned else []
        first = ". ".join(str(error).split(". ")[:2])[:200]
        raise RunFailure("\n".join([f"out of memory ({first}). To use less:", *lines])) from None


def check(config: Config, place: Place) -> Layout:
    """Refuse a job that cannot run, before it allocates anything or waits for another rank."""
    shape = resolve(config.model)[1]
    layout = plan_layout(config, shape, place.ranks)
    plan_batching(config, layout)

    if config.compile.enable:
        check_compiler(config.compile.backend, place.device, "compile.enable")
    check_state_fits(config, layout, place)
    return layout
