import pytest
import torch

from tests.support.devices import DEVICES, assert_matches, normal
from tests.support.interpreter import interpreted, on_device
from titanlite.ops.attention.causal import (
    attention,
    attention_backward,
    attention_forward,
    reference_attention,
)
from titanlite.ops.attention.flash import TILE, Mask
from titanlite.ops.backends import Kernels

KERNELS = [
    ("cpu", "cpu_flash"),
    ("cpu", "matmul"),
    pytest.param("cuda", "flash", marks=pytest.mark.cuda),
    pytest.param("cuda", "cudnn", marks=pytest.mark.cuda),
    pytest.param("cuda", "triton", marks=pytest.mark.cuda),
    pytest.param("cuda", "matmul", marks=pytest.mark.cuda),
]
SEQ = TILE + 22


@pytest.mark.parametrize(("device", "kernel"), KERNELS)
@pytest.mark.parametrize(("kv_heads", "width", "v_width"), [(2, 16, 16), (4, 12, 6), (4, 24, 8)])
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(
    ("window", "packed"), [(0, False), (7, False), (SEQ - 1, False), (0, True), (7, True)]
)
def test_attention_matches_the_reference(
    window, packed, sinks, kv_heads, width, v_width, device, kernel
):
    compare(device, kernel, window, packed, sinks, kv_heads, width, v_width)


@pytest.mark.parametrize(
    "case",
    [
        (0, False, False, 2, 16, 16),
        (7, False, True, 1, 12, 6),
        (0, True, False, 4, 192, 128),
        (70, True, True, 2, 40, 24),
    ],
)
def test_the_triton_kernels_match_the_reference_in_fp32(case):
    interpreted(compare, "cpu", "triton", *case)


def test_the_triton_kernels_find_a_document_among_more_than_one_load_of_offsets():
    interpreted(compare, "cpu", "triton", 0, True, False, 4, 16, 16, range(0, 2 * SEQ, 3))


def _sliced_values(device, kernel):
    def case(attend):
        return lambda q, kv: attend(q, kv[..., :16], kv[..., 16:], None)

    allowed = torch.ones(SEQ, SEQ, dtype=torch.bool, device=device).tril()
    assert_matches(
        case(lambda *tensors: attention(*tensors, Mask(0, None), 0.3, Kernels(0, kernel))),
        case(lambda *tensors: reference_attention(*tensors, allowed, 0.3)),
        normal(device, (2, SEQ, 4, 16), (2, SEQ, 2, 16 + 24)),
    )


@pytest.mark.parametrize(("device", "kernel"), [("cpu", "triton"), *KERNELS])
def test_keys_and_values_may_be_slices_of_one_tensor(device, kernel):
    on_device(device, _sliced_values, kernel)


def compare(device, kernel, window, packed, sinks, kv_heads, width, v_width, starts=None):
    kernels = Kernels(0, kernel)
    starts = (starts or [0, 1, 40, TILE + 3, SEQ, SEQ + TILE]) if packed else [0, SEQ]
    owner = torch.tensor([sum(i >= s for s in starts) for i in range(2 * SEQ)]).view(2, 1, SEQ)
    allowed = torch.ones(SEQ, SEQ, dtype=torch.bool).tril().triu(1 - (window or SEQ))
    allowed = (allowed & (owner[..., None] == owner[..., None, :])).to(device)
    documents = torch.tensor([*starts, 2 * SEQ], dtype=torch.int32, device=device)
    mask = Mask(window, documents if packed else None)
    shapes = [(2, SEQ, 4, width), (2, SEQ, kv_heads, width), (2, SEQ, kv_heads, v_width)]
    assert_matches(
        lambda *tensors: attention(*tensors, mask, 0.3, kernels),
        lambda *tensors: reference_attention(*tensors, allowed, 0.3),
        normal(device, *shapes, (4,) if sinks else None),
    )


def test_a_late_document_is_right_when_whole_blocks_of_keys_are_masked():
    owner = (torch.arange(700) >= 600).int()
    allowed = (owner[:, None] == owner).tril()[None, None]
    mask = Mask(0, torch.tensor([0, 600, 700], dtype=torch.int32))
    assert_matches(
        lambda *qkv: attention(*qkv, None, mask, 0.3, Kernels(0, "cpu_flash")),
        lambda *qkv: reference_attention(*qkv, None, allowed, 0.3),
        normal("cpu", *[(1, 700, 1, 8)] * 3),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_the_custom_ops_agree_with_their_schemas_and_fake_kernels(device):
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    *qkv, sinks = normal(device, (2, 9, 4, 16), (2, 9, 2, 16), (2, 9, 2, 8), (4,))
    options = (None, 4, 0.3, "cpu_flash" if device == "cpu" else "flash")
    torch.library.opcheck(attention_forward, (*qkv, sinks, *options), test_utils=checks)
    out, lse = attention_forward(*qkv, sinks, *options)
    tensors = [t.detach() for t in (out, *qkv, out, lse)]
    torch.library.opcheck(attention_backward, (*tensors, *options), test_utils=checks)
