"""The check of stream order: on traces written out here, and on faults planted in real code."""

import pytest

from tests.dry_gpu.stream_order import check
from tests.support.dry_jobs import on_dry_gpu
from tests.support.runs import job

SIDE_WRITES = "allocate 100 0; write 7 100 8 nccl:recv; record 1 7"


@pytest.mark.parametrize(
    ("lines", "fault"),
    [
        (f"{SIDE_WRITES}; read 0 104 8 add", "add on the default stream reads a buffer that nccl"),
        (f"{SIDE_WRITES}; read 0 108 8 add", None),
        (f"{SIDE_WRITES}; await 1 0; read 0 100 8 add", None),
        (f"{SIDE_WRITES}; await 1 9; read 0 100 8 add", "did not wait"),
        (f"{SIDE_WRITES}; await 1 9; record 2 9; await 2 0; read 0 100 8 add", None),
        (f"{SIDE_WRITES}; sync stream 0; read 0 100 8 add", "did not wait"),
        (f"{SIDE_WRITES}; sync stream 7; read 0 100 8 add", None),
        (f"{SIDE_WRITES}; sync device 0; read host 100 8 add", None),
        (f"{SIDE_WRITES}; done 1; read 0 100 8 add", None),
        ("record 1 7; write 7 100 8 copy_; await 1 0; read 0 100 8 add", "did not wait"),
        ("read 7 100 8 nccl:send; read 0 100 8 add", None),
        ("read 7 100 8 nccl:send; write 0 100 8 add_", "writes a buffer that nccl:send"),
        ("write 0 100 8 copy_; read host 100 8 add", "add on the host reads"),
        ("write host 100 8 fill_; read 0 100 8 copy_", None),
        (f"{SIDE_WRITES}; free 100", "freed while nccl:recv on stream 7 still uses it"),
        (f"{SIDE_WRITES}; await 1 0; free 100", None),
        ("allocate 100 0; read 7 100 0 nccl:send; free 100", None),
        (f"{SIDE_WRITES}; allocate 50 0; free 50", None),
        (f"{SIDE_WRITES}; free 100; record 2 7", None),
        (f"allocate 50 0; {SIDE_WRITES}; free 100; record 2 7; free 50", None),
    ],
)
def test_a_trace_has_a_fault_only_where_nothing_orders_the_two(lines, fault):
    found = check(lines.split("; "))
    assert len(found) == (fault is not None)
    assert all(fault in each for each in found)


@pytest.mark.dry_gpu
def test_a_missing_wait_in_expert_dispatch_fails_the_job(tmp_path):
    script = tmp_path / "planted.py"
    script.write_text(
        "import sys\n"
        "from titanlite import cli\n"
        "from titanlite.parallel.experts.lanes import Flight\n"
        "Flight.wait = lambda flight: flight.arriving\n"
        "sys.exit(cli.main(['train', *sys.argv[1:]]))\n"
    )
    words = job(tmp_path / "run", "--parallelism.expert_parallel_degree=2", "--compile.no-enable")
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    said = on_dry_gpu("--cards 2 --check-streams", *torchrun, script, *words, status=1)
    assert "Training is complete" in said
    assert "on the default stream reads a buffer that nccl:" in said


FREES = """
import sys, torch, torch.distributed as dist
dist.init_process_group("nccl", rank=0, world_size=2, store=dist.HashStore())
side = torch.cuda.Stream()
for collective, protect in (("reduce", False), ("gather", True)):
    x = torch.ones(8, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(x) if collective == "reduce" else dist.all_gather([x * 1, x * 1], x)
    if protect:
        x.record_stream(side)
    del x
    torch.cuda.synchronize()
dist.destroy_process_group()
"""


@pytest.mark.dry_gpu
def test_a_buffer_freed_under_a_collective_is_found_unless_its_stream_was_recorded():
    said = on_dry_gpu("--check-streams", "python", "-c", FREES, status=1)
    assert "1 stream-order fault(s)" in said
    assert "a buffer is freed while nccl:all_reduce" in said
