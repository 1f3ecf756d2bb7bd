"""What run_train.sh runs: check the job once, then start this node's ranks through torchrun."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time

import psutil

from titanlite import hub
from titanlite.config.load import load_config
from titanlite.errors import INTERRUPTED, RunFailure, UserError
from titanlite.output import configure_logging, outliving_the_terminal, report_error
from titanlite.runtime.signals import stop_signals

log = logging.getLogger("titanlite.launcher")


def number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise UserError(f"{name}={text} should be a whole number, at least {least}.")
    return int(text) if text else default


def count_of_nodes() -> int:
    return number("NNODES", number("SLURM_STEP_NUM_NODES", 1, least=1), least=1)


def _gpus() -> int:
    import torch

    from titanlite.ops.devices import use_gpu

    return torch.cuda.device_count() if use_gpu() else 0


def ranks_of_job() -> int:
    """Return how many ranks a launch from here would have, on all nodes."""
    return count_of_nodes() * number("NGPU", _gpus() or 1, least=1)


def _nodes(timeout: int) -> tuple[int, list[str]]:
    """Return the number of nodes, and torchrun's options for joining them."""
    from titanlite.runtime.process_group import slurm_address

    nodes = count_of_nodes()
    if nodes == 1:
        return 1, ["--standalone", "--local-addr=127.0.0.1"]
    node = number("NODE_RANK", number("SLURM_NODEID", nodes, least=0), least=0)
    if node >= nodes:
        raise UserError(f"with NNODES={nodes}, set NODE_RANK on each node, from 0 to {nodes - 1}.")
    slurm_host, slurm_port = slurm_address() or (None, "29500")
    host = os.environ.get("MASTER_ADDR") or slurm_host
    if not host:
        raise UserError(f"with NNODES={nodes}, set MASTER_ADDR to the address of node 0.")
    port = number("MASTER_PORT", int(slurm_port), least=1)
    if port > 65535:
        raise UserError(f"MASTER_PORT={port} should be at most 65535.")
    options = {
        "nnodes": nodes,
        "node-rank": node,
        "master-addr": host,
        "master-port": port,
        "rdzv-conf": f"timeout={timeout}",
    }
    return nodes, [f"--{name}={value}" for name, value in options.items()]


def _forward_stop_signals() -> None:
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
            with contextlib.suppress(OSError):  # The terminal may be what has gone.
                os.write(2, b"\nStopping after this step. Ctrl-C now exits without saving.\n")
        elif number == signal.SIGINT:
            for rank in psutil.Process().children():
                rank.kill()
            os._exit(INTERRUPTED)

    threading.Thread(target=tell_ranks, daemon=True).start()
    for each in stop_signals():
        signal.signal(each, handle)


@outliving_the_terminal()
def launch_ranks(words: list[str]) -> int:
    if file := os.environ.get("CONFIG_FILE"):
        words = [f"--job.config_file={file}", *words]
    if mode := os.environ.get("COMM_MODE"):
        words = [f"--comm.mode={mode}", *words]
    logging.getLogger("titanlite").setLevel(logging.ERROR)  # Rank 0 gives the config's notices.
    config = load_config(None, words)
    if config.comm.mode == "fake_backend":
        os.execv(sys.executable, [sys.executable, "-m", "titanlite.train", *words])
    configure_logging()

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from titanlite.runtime.sockets import make_room_for
    from titanlite.train.job import NEW_RUN, continues_a_run, resolve_job

    gpus = _gpus()
    local_ranks = number("NGPU", gpus or 1, least=1)
    if gpus and local_ranks > gpus:
        raise UserError(f"NGPU={local_ranks}, but only {gpus} GPUs are visible. Lower NGPU.")
    nodes, joining = _nodes(config.comm.init_timeout_seconds)
    if not hub.is_hub_name(config.model.flavor):  # Only rank 0 asks the Hub.
        # What it refuses needs no device to tell.
        resolve_job(config, nodes * local_ranks, None, None if continues_a_run(config) else NEW_RUN)
    make_room_for(nodes * local_ranks)  # This process may hold the job's store.
    if not gpus:
        log.info("No GPU is visible, so this runs on the CPU, as %d gloo process(es).", local_ranks)
    if local_ranks > 1:
        threads = max(1, torch.get_num_threads() // local_ranks)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))

    for part in ("", ".multiprocessing.api", ".agent.server.api"):
        logging.getLogger(f"torch.distributed.elastic{part}").setLevel(logging.CRITICAL)
    options = [*joining, f"--nproc-per-node={local_ranks}"]
    # torchrun allows its ranks only 30 seconds after a signal, so it handles only the urgent one.
    options.append("--signals-to-handle=SIGQUIT")
    os.environ["TITANLITE_LAUNCHER_PID"] = str(os.getpid())  # See die_with_launcher.
    _forward_stop_signals()
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "--", "titanlite.train", *words]))
    except SignalException as stop:
        return 128 + stop.sigval
    except torch.distributed.DistError as error:
        raise RunFailure(
            f"cannot reach the other nodes ({str(error).splitlines()[0][:160]}).\nCheck that all "
            f"{nodes} are running, with their own NODE_RANK and the same MASTER_ADDR and "
            "MASTER_PORT."
        ) from None
    except ChildFailedError as failure:
        exit_codes = [each.exitcode for each in failure.failures.values()]
        if UserError.status in exit_codes:
            return UserError.status  # The rank has said what the mistake was.
        rank, first = failure.get_first_failure()
        if first.exitcode == INTERRUPTED:
            return INTERRUPTED  # The rank has said so.
        if -first.exitcode in stop_signals():  # Ranks catch these while they have work to lose.
            log.info("Stopped by a signal, with nothing to save. The same command goes on.")
            return 128 - first.exitcode
        how = "failed"
        if first.exitcode < 0:
            how = f"was killed by {signal.Signals(-first.exitcode).name}"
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
