"""Under `debug.layout_invariant` a card is asked for the same arithmetic on any layout.

The dry GPU's values come from the CPU, so they cannot show a kernel that a card picks by a shape,
a stride or an address. These tests compare what such a choice would be made from.
"""

from unittest import mock

import pytest
import torch

from tests.support import invariant
from tests.support.first_rank import first_rank
from titanlite import load_config

pytestmark = pytest.mark.dry_gpu

ADDING = ("mm", "addmm", "addmm_", "bmm", "sum", "mean", "cumsum", "logsumexp")
ADDING_PARTS = ("attention", "rms_norm", "softmax", "embedding_dense")


def requests(family, ranks, names):
    """Return a step's distinct Triton binaries, and its calls that add floats."""
    from triton.runtime.jit import JITFunction

    from tests.dry_gpu.kernels import Observer, observing, tensors_in

    seen, run = set(), JITFunction.run

    class Calls(Observer):
        def operator(self, operator, args, kwargs):
            name, tensors = operator.overloadpacket.__name__, tensors_in(args)
            adds = name in ADDING or any(part in name for part in ADDING_PARTS)
            if adds and tensors[0].dtype in (torch.bfloat16, torch.float32):
                # cuBLASLt is told an address's alignment up to 256 bytes.
                seen.add((name, *((*t.shape, *t.stride(), t.data_ptr() % 256) for t in tensors)))
            return operator(*args, **kwargs)

        def triton(self, launch):
            pass

    def noting(kernel, *args, **kwargs):
        built = run(kernel, *args, **kwargs)
        if not kernel.fn.__module__.endswith(("exact_sums", "sort")):  # Those add integers.
            seen.add((kernel.__name__, built.hash))
        return built

    rows = f"--training.global_batch_size={2 * ranks}"
    # The number of documents would follow the rows, which are drawn anew for each layout.
    words = invariant.words(family, f"{names} unmasked", invariant.MODE, rows)
    with (
        first_rank(load_config(None, words), ranks) as (_, step),
        mock.patch.object(JITFunction, "run", noting),
        observing(Calls()),
    ):
        step()
    return seen


@pytest.mark.parametrize(
    ("family", "shared"), [("gpt_oss", ""), ("deepseek_v3", "lora"), ("qwen3", "rowwise")]
)
def test_no_layout_changes_a_binary_or_the_operands_of_a_sum(family, shared):
    alone = requests(family, 1, shared)
    assert {"mm", "activate_kernel" if shared != "rowwise" else "peak_kernel"} < {
        each[0] for each in alone
    }
    for ranks, names in ((3, ""), (4, "replicate overflowing"), (4, "expert4 full")):
        assert sorted(requests(family, ranks, f"{shared} {names}") ^ alone) == [], names
