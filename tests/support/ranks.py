"""Runs a function on N gloo ranks. One set of processes serves every test of that size."""

import atexit
import gc
import multiprocessing
import os
import pickle
import queue
import tempfile
import traceback
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from titanlite.errors import UserError

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["titanlite.tools.train", "torch._dynamo"])
pools = {}


def serve(rank, size, store, inbox, outbox):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    gc.freeze()  # A collection would copy every page that the fork shares.
    if hasattr(os, "SCHED_BATCH"):  # With more ranks than cores, gloo's threads spin on each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        function, args, kwargs = pickle.loads(inbox.get())
        try:
            result = function(*args, **kwargs)
        except UserError as error:
            result = error
        except BaseException:
            result = RuntimeError(f"rank {rank}:\n{traceback.format_exc()}")
        outbox.put((rank, pickle.dumps(result)))


def stop(size):
    for process in pools.pop(size)[0]:
        process.kill()


def on_ranks(size, function, *args, **kwargs):
    """Return each rank's `function(*args, **kwargs)`. It must be a module-level function."""
    # Every job leaves process groups behind, and each of those keeps threads.
    if size in pools and psutil.Process(pools[size][0][0].pid).num_threads() > 150:
        stop(size)
    if size not in pools:
        store = tempfile.mkdtemp() + "/store"
        inboxes, outbox = [context.Queue() for _ in range(size)], context.Queue()
        processes = [
            context.Process(target=serve, args=(rank, size, store, inboxes[rank], outbox))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        pools[size] = processes, inboxes, outbox
    processes, inboxes, outbox = pools[size]
    for inbox in inboxes:
        inbox.put(pickle.dumps((function, args, kwargs)))
    results = {}
    try:
        while len(results) < size:
            try:
                rank, result = outbox.get(timeout=1)
            except queue.Empty:
                assert all(process.is_alive() for process in processes), "a rank died"
                continue
            results[rank] = pickle.loads(result)
            if isinstance(results[rank], Exception):
                raise results[rank]
    except BaseException:
        stop(size)
        raise
    return [results[rank] for rank in range(size)]


@atexit.register
def stop_all():
    for size in list(pools):
        stop(size)
