"""What run_train.sh runs: check the job once, then start this node's ranks through torchrun."""

import logging
import os
import signal
import sys

from titanlite.config.load import load_config
from titanlite.errors import UserError
from titanlite.output import configure_logging, report_error

log = logging.getLogger("titanlite.launcher")


def number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise UserError(f"{name}={text} should be a whole number, at least {least}.")
    return int(text) if text else default


def launch_ranks(words: list[str]) -> int:
    if file := os.environ.get("CONFIG_FILE"):
        words = [f"--job.config_file={file}", *words]
    logging.getLogger("titanlite").setLevel(logging.ERROR)  # Rank 0 gives the config's notices.
    config = load_config(None, words)
    configure_logging()

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from titanlite.models import resolve
    from titanlite.parallel.layout import plan_batching, plan_layout

    gpus = torch.cuda.device_count()
    local_ranks = number("NGPU", gpus or 1, least=1)
    if gpus and local_ranks > gpus:
        raise UserError(f"NGPU={local_ranks}, but only {gpus} GPUs are visible. Lower NGPU.")
    if number("NNODES", 1, least=1) > 1:
        raise UserError("run_train.sh does not join nodes. Use torchrun -m titanlite.train.")
    shape = resolve(config.model)[1]
    plan_batching(config.training, plan_layout(config.parallelism, shape, local_ranks))
    if not gpus:
        log.info("No GPU is visible, so this runs on the CPU, as %d gloo process(es).", local_ranks)
    if local_ranks > 1:
        os.environ.setdefault(
            "OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // local_ranks))
        )

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={local_ranks}"]
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "--", "titanlite.train", *words]))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failure:
        if any(each.exitcode == 2 for each in failure.failures.values()):
            return 2  # The rank has said what the mistake was.
        rank, first = failure.get_first_failure()
        how = (
            f"was killed by {signal.Signals(-first.exitcode).name}"
            if first.exitcode < 0
            else "failed"
        )
        print(f"error: rank {rank} (process {first.pid}) {how}.", file=sys.stderr)
        return 1
    return 0


def main(words: list[str]) -> int:
    if {"-h", "--help"} & set(words):
        os.execv(sys.executable, [sys.executable, "-m", "titanlite.train", "--help"])
    try:
        return launch_ranks(words)
    except UserError as error:
        return report_error(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
