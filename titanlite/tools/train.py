"""One rank's whole job: check that it can work, join the other ranks, and train."""

import contextlib
import logging
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from titanlite import hub, plugins
from titanlite.checkpoint.export import hf_config
from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.errors import RunFailure, UserError
from titanlite.metrics.records import run_folder, versions
from titanlite.models import resolve
from titanlite.ops.compiler import check_compiler
from titanlite.ops.devices import capability_of
from titanlite.output import outliving_the_terminal, printing_plain_text
from titanlite.parallel.mesh import World
from titanlite.plan.cards import CARDS
from titanlite.plan.startup import REMEDY, check_state_fits, check_step_fits
from titanlite.runtime import allocator
from titanlite.runtime.agreement import check_agreement
from titanlite.runtime.device import determinism
from titanlite.runtime.hub_answers import first_rank_asks_the_hub
from titanlite.runtime.process_group import RankInfo, process_group, ranks_on_every_node
from titanlite.runtime.signals import die_with_launcher
from titanlite.runtime.watchdog import explaining_a_lost_rank
from titanlite.tools.generate import Sampling, generate
from titanlite.tools.torchrun import number
from titanlite.train.checkpointer import saves_checkpoints
from titanlite.train.job import NEW_RUN, Job, continues_a_run, resolve_job
from titanlite.train.loop import train

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 200


@outliving_the_terminal()
def launch(config: Config) -> Path:
    rank_info = RankInfo.from_environment()
    if config.comm.mode == "fake_backend":
        if rank_info.rank == 0:
            with printing_plain_text():
                _dry_run(config, rank_info)
        return run_folder(config)
    die_with_launcher()
    with determinism(config.debug):
        # The ranks must have met before rank 0 can hand them a model's shape from the Hub.
        job = None if hub.is_hub_name(config.model.flavor) else check(config, rank_info)
        with (
            process_group(rank_info, config.comm),
            explaining_a_lost_rank(rank_info.ranks),
            first_rank_asks_the_hub(config.comm.init_timeout_seconds),
        ):
            if rank_info.device.type == "cuda":
                allocator.prefer_expandable_segments()
            check_agreement(_facts(config))
            job = _on_these_nodes(job or check(config, rank_info), rank_info)
            complete = _train_within_memory(job, World(job.layout, rank_info.device), rank_info)
    if complete and saves_checkpoints(job) and config.job.sample_prompt and rank_info.rank == 0:
        with printing_plain_text():
            _show_sample(config, config.job.sample_prompt)
    return run_folder(config)


def _facts(config: Config) -> dict[str, Any]:
    """Return what must be the same on every rank."""
    checksums = [plugin["sha256"] for plugin in plugins.records(config.job.plugins)]
    return keys.flatten(
        {"version": versions(), "plug-in checksums": checksums, **config.model_dump()}
    )


def _on_these_nodes(job: Job, rank_info: RankInfo) -> Job:
    if job.layout.expert == 1:
        return job
    per_node = job.config.parallelism.ranks_per_node or ranks_on_every_node(rank_info)
    if per_node is None:
        log.info(
            "The launcher's nodes differ in size, or it does not say, so tokens go straight to "
            "their experts' ranks. parallelism.ranks_per_node sets the size."
        )
    return job.updated(layout=job.layout.on_nodes_of(per_node or 1))


def _dry_run(config: Config, rank_info: RankInfo) -> None:
    """Plan for the GPUs that NGPU and NNODES ask for, of the kind that is here if it is known."""
    from titanlite.plan.command import plan_command

    asked = number("NGPU", torch.cuda.device_count() or 1, least=1) * number("NNODES", 1, least=1)
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    here = name.lower().replace(" ", "")
    card = next((card for name, card in CARDS.items() if name in here), CARDS["h100"])
    plan_command(
        config,
        rank_info.ranks if rank_info.ranks > 1 else asked,
        card,
        searching=False,
        as_json=False,
    )


def _show_sample(config: Config, prompt: str) -> None:
    folder, seed = run_folder(config), config.debug.seed
    print(f"\nA sample:\n\n{prompt}", end="")
    generate(str(folder), prompt, SAMPLE_TOKENS, Sampling(temperature=0.6, seed=seed))
    script = Path(sys.executable).with_name("titanlite")
    program = f"{shlex.quote(sys.executable)} -m titanlite"
    if script.exists():
        program = (
            "titanlite" if shutil.which("titanlite") == str(script) else shlex.quote(str(script))
        )
    run = shlex.join([str(folder), *(f"--plugin={name}" for name in config.job.plugins)])
    print(
        f"\nTry next:\n  {program} generate {run} --prompt {shlex.quote(prompt)}\n"
        f"  {program} eval {run} YOUR_TEXT.txt"
    )
    with contextlib.suppress(UserError):  # A model that cannot be exported gets no such hint.
        hf_config(*resolve(config, allow_unbuilt=True))
        print(f"  {program} export {run} {shlex.quote(str(folder / 'hf'))}")


def _train_within_memory(job: Job, world: World, rank_info: RankInfo) -> bool:
    """Refuse a job that is planned not to fit, and say what to change if memory runs out."""
    planned = None

    def check_fit(settled: Job) -> Job:
        nonlocal planned
        planned = world.on_first(lambda: check_step_fits(settled, rank_info))
        if planned and settled.config.compile.enable and not planned.compiled:
            log.warning(
                "This job runs eagerly, which is slower. Compiled, it is planned to fail or not "
                "to fit. `titanlite plan` with --compile.enable shows which."
            )
            settled = settled.updated(compiled=False)
        return settled.keeping(planned.keeps if planned else ())

    try:
        return train(job, world, check_fit)
    except (RuntimeError, MemoryError) as error:
        out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not out_of_memory and "allocate memory" not in str(error):
            raise
        lines = [allocator.ways_to_use_less(job.requested, world.device)]
        if planned and planned.keeps:
            lines.insert(0, '- set parallelism.fsdp_reshard_after_forward = "always"')
        if planned and planned.account:
            lines += [f"The plan was as follows. {planned.account}", REMEDY]
        first = ". ".join(str(error).split(". ")[:2])[:200]
        raise RunFailure("\n".join([f"out of memory ({first}). To use less:", *lines])) from None


def check(config: Config, rank_info: RankInfo) -> Job:
    """Refuse a job that cannot run, before it allocates anything or waits for another rank."""
    past = None if continues_a_run(config) else NEW_RUN
    job = resolve_job(config, rank_info.ranks, capability_of(rank_info.device), past)
    if job.config.compile.enable:
        check_compiler(config.compile.backend, rank_info.device, "compile.enable")
    check_state_fits(job, rank_info)
    return job
