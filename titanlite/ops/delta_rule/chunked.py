"""The gated delta rule in plain PyTorch and fp32, a chunk of tokens at a time (arXiv:2412.06464).

Within a chunk that starts from the state S, the tokens' corrections U solve a triangular system:

    (I + beta * strictly_lower(K K^T * between)) U = beta * (V - since_start * K S)
    out = since_start * Q S + (Q K^T * between) U
    next S = since_start[-1] * S + (until_end * K)^T U

The next state is linear in S, so only one matmul for each chunk has to wait for the chunk before.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the result and the last state, which is [batch, value heads, key width, value width]."""
    chunks = _Chunks(q, k, v, g, beta)
    states = chunks.states(state)
    out = chunks.since_start * (chunks.q @ states[:-1]) + chunks.scores @ chunks.corrections(states)
    return _join(out, v), states[-1]


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> list[Tensor]:
    """Return the gradient of each input. The states are computed again, starting from zero."""
    c = _Chunks(q, k, v, g, beta)
    grad = _split(grad, v.shape[2])
    states = c.states(None)
    u, before = c.corrections(states), states[:-1]

    d_u = c.scores.mT @ grad
    d_after = torch.zeros_like(states)
    d_after[:-1] = (c.since_start * c.q).mT @ grad - c.erased.mT @ d_u
    for n in reversed(range(1, len(before))):
        _add_product(d_after[n], c.transition[n].mT, d_after[n + 1])
    d_after = d_after[1:]
    d_right = c.inverse.mT @ (d_u + (c.until_end * c.k) @ d_after)

    d_scores, d_system = grad @ u.mT, -(d_right @ u.mT).tril(-1)
    via_out, via_right, via_next = grad @ before.mT, d_right @ before.mT, u @ d_after.mT
    d_qk, d_kk = d_scores * c.between, d_system * c.beta * c.between
    d_q = c.since_start * via_out + d_qk @ c.k
    d_k = d_qk.mT @ c.q + (d_kk + d_kk.mT) @ c.k
    d_k += c.until_end * via_next - c.since_start * c.beta * via_right
    recalled = c.since_start * _dot(c.k, via_right)
    d_beta = _dot(d_right, c.v) - recalled + _dot(d_system, c.overlaps)

    # These are the gradients of the decays' logarithms. Each of those is a sum over a run of g.
    d_between = d_scores * c.scores + d_system * c.beta * c.overlaps
    d_between[..., -1:, :] += (c.until_end * _dot(c.k, via_next)).mT
    d_since = c.since_start * _dot(c.q, via_out) - c.beta * recalled
    d_since[..., -1, :] += c.since_start[..., -1, :] * _dot(before, d_after).sum(-2)
    d_g = (c.lower.mT @ d_between).tril(-1).sum(-1, keepdim=True) + c.lower.mT @ d_since

    grads = d_q, d_k, c.beta * d_right, d_g, d_beta
    return [_join(each, like) for each, like in zip(grads, (q, k, v, g, beta), strict=True)]


class _Chunks:
    """What follows from each chunk alone. Tensors are [chunks, batch, value heads, token, width]."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
        self.q, self.k, self.v, g, self.beta = (_split(t, v.shape[2]) for t in (q, k, v, g, beta))
        self.lower = g.new_ones(CHUNK, CHUNK).tril()
        # Each run of g is summed on its own. A difference of two long sums would lose its digits.
        self.between = (self.lower @ (g * self.lower.tril(-1))).exp().tril()
        self.since_start = (self.lower @ g).exp()
        self.until_end = self.between[..., -1, :, None]

        self.scores = self.q @ self.k.mT * self.between
        self.overlaps = (self.k @ self.k.mT * self.between).tril(-1)
        self.inverse = _invert(self.beta * self.overlaps)
        # The corrections are `written - erased @ S`.
        self.written = self.inverse @ (self.beta * self.v)
        self.erased = self.inverse @ (self.beta * self.since_start * self.k)
        kept = self.since_start[..., -1:, :] * _identity(k.shape[-1], g)
        self.transition = kept - (self.until_end * self.k).mT @ self.erased

    def states(self, first: Tensor | None) -> Tensor:
        """Return the state before each chunk, and then the one after the last."""
        added = (self.until_end * self.k).mT @ self.written
        states = torch.cat([torch.zeros_like(added[:1]) if first is None else first[None], added])
        for n in range(len(added)):
            _add_product(states[n + 1], self.transition[n], states[n])
        return states

    def corrections(self, states: Tensor) -> Tensor:
        return self.written - self.erased @ states[:-1]


def _invert(below: Tensor) -> Tensor:
    """Return the inverse of I + `below`, by halves. Matmuls need no solver library on the card."""
    half = below.shape[-1] // 2
    if half == 1:
        return _identity(2, below) - below
    first, second = _invert(torch.stack([below[..., :half, :half], below[..., half:, half:]]))
    corner = -(second @ below[..., half:, :half] @ first)
    return torch.cat([F.pad(first, (0, half)), torch.cat([corner, second], -1)], -2)


def _split(x: Tensor, heads: int) -> Tensor:
    """Repeat each head that value heads share, and pad with tokens that change nothing."""
    x = x.reshape(*x.shape[:3], 1, -1).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)
    x = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % CHUNK)).unflatten(1, (-1, CHUNK))
    return x.permute(1, 0, 3, 2, 4).float().contiguous()


def _join(chunks: Tensor, like: Tensor) -> Tensor:
    """Undo `_split`. The copies of a head are summed."""
    x = chunks.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : like.shape[1]]
    return (
        x.unflatten(2, (like.shape[2], -1)).sum(3).reshape(like.shape).to(like.dtype).contiguous()
    )


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.view(-1, *total.shape[2:]).baddbmm_(a.flatten(0, 1), b.flatten(0, 1))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)
