"""What run_train.sh runs: check the job once, then start this node's ranks through torchrun."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time

import psutil

from titanlite.config.load import load_config
from titanlite.errors import UserError
from titanlite.output import configure_logging, report_error

log = logging.getLogger("titanlite.launcher")


def number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise UserError(f"{name}={text} should be a whole number, at least {least}.")
    return int(text) if text else default


def _forward_stop_signals() -> threading.Event:
    """Pass a stop signal on to the ranks, and then wait for them however long they take."""
    asked = threading.Event()
    told: set[int] = set()

    def tell_ranks() -> None:
        asked.wait()
        while True:  # Ranks that start later are told too.
            for rank in psutil.Process().children():
                if rank.pid not in told:
                    told.add(rank.pid)
                    with contextlib.suppress(psutil.NoSuchProcess):
                        rank.terminate()
            time.sleep(0.1)

    def handle(number: int, _: object) -> None:
        if not asked.is_set():
            asked.set()
            os.write(2, b"\nStopping after this step. Ctrl-C now exits without saving.\n")
        elif number == signal.SIGINT:
            for rank in psutil.Process().children():
                rank.kill()
            os._exit(130)

    threading.Thread(target=tell_ranks, daemon=True).start()
    for each in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(each, handle)
    return asked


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

    for part in ("", ".multiprocessing.api", ".agent.server.api"):
        logging.getLogger(f"torch.distributed.elastic{part}").setLevel(logging.CRITICAL)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={local_ranks}"]
    # On a signal torchrun allows its ranks 30 seconds, so it is left only those that mean "now".
    options.append("--signals-to-handle=SIGHUP,SIGQUIT")
    asked_to_stop = _forward_stop_signals()
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "--", "titanlite.train", *words]))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failure:
        if any(each.exitcode == 2 for each in failure.failures.values()):
            return 2  # The rank has said what the mistake was.
        if asked_to_stop.is_set() and any(
            each.exitcode == -signal.SIGTERM for each in failure.failures.values()
        ):
            log.info("Stopped during start-up, with nothing to save.")
            return 128 + signal.SIGTERM
        rank, first = failure.get_first_failure()
        how = (
            f"was killed by {signal.Signals(-first.exitcode).name}"
            if first.exitcode < 0
            else "failed"
        )
        if first.exitcode == -signal.SIGKILL:
            how += ". If the machine ran out of memory, lower training.local_batch_size or NGPU"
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
