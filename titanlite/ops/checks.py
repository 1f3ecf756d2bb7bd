"""Checks each fast op against its plain reference, forward and backward, on the real device.

The inputs come from a generator of their own, so a check leaves the run's random state alone.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.errors import gist
from titanlite.ops.adam import AdamStep, Moments, Trained, adam_update
from titanlite.ops.attention.causal import attention, reference_attention
from titanlite.ops.attention.flash import Mask
from titanlite.ops.backends import Kernels
from titanlite.ops.delta_rule.gated import FORGET, delta_rule, token_by_token
from titanlite.ops.experts.grouped import sort_pairs
from titanlite.ops.experts.routed import ExpertWeights, reference_experts, routed_experts
from titanlite.ops.experts.routing import choose_experts
from titanlite.ops.experts.rows import sum_present
from titanlite.ops.experts.spread import Room, spread
from titanlite.ops.experts.stages import sort_of
from titanlite.ops.loss import IGNORE, linear_loss, reference_loss
from titanlite.ops.quant.formats import HIGH, Precision
from titanlite.ops.quant.linear import quantized_linear
from titanlite.ops.rounding import Noise, round_into

TOKENS = 300
EXPERTS = 5


@dataclass(frozen=True)
class Sizes:
    """The widths to check at. Kernels are specialised for them, so a run gives its model's."""

    dim: int = 264
    hidden: int = 136
    limit: float = 7.0
    biases: bool = True
    vocab_size: int = 5000
    qk_width: int = 64
    v_width: int = 64
    v_stride: int = 0
    """If set, the values are a slice of heads of this width."""
    linear_heads: tuple[int, int] = (2, 4)
    """The delta rule's key heads and value heads, on one rank."""
    linear_widths: tuple[int, int] = (64, 64)
    linear_tokens: int = 150
    """fla tunes its tiles in its first call, so that call's row should be as long as a job's."""
    experts: int = 24
    choice: tuple[int, int, int, int] = (4, 4, 2, 2)
    """The arguments of `choose_experts`, from top-k on."""
    z_coeff: float = 0.0
    """That of the loss's z-loss, for which the kernel is another."""


def caught(check: Callable[[], str | None]) -> str | None:
    try:
        with torch.enable_grad():
            return check()
    except Exception as error:  # A kernel that does not build or launch is wrong too.
        return gist(error)


@contextlib.contextmanager
def _without_sdpa_reference() -> Iterator[None]:
    """Disable the reference that PyTorch's attention silently takes if no fused kernel applies."""
    allowed = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_math_sdp(allowed)


class Checker:
    """Runs the checks. Each returns what is wrong with an op, or None."""

    def __init__(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> None:
        self.sizes, self.device, self.dtype = sizes, device, dtype
        self.random = torch.Generator(device).manual_seed(0)

    def problem(self, op: str, kernels: Kernels) -> str | None:
        checks: dict[str, Callable[[Kernels], str | None]] = {
            "experts": self._experts,
            "attention": functools.partial(self._attention, masked=False),
            "masked_attention": functools.partial(self._attention, masked=True),
            "delta_rule": self._delta_rule,
            "loss": self._loss,
            "update": self._update,
        }
        return caught(lambda: checks[op](kernels))

    def quantized_problem(
        self, recipe: str, grouped: bool, experts: str = "grouped_mm"
    ) -> str | None:
        """Check the card's scaled matmuls against their emulation. `experts` is their backend.

        Without a GPU, check the emulation against high precision.
        """
        dim, hidden = self.sizes.dim, self.sizes.hidden
        if not grouped or math.gcd(dim, hidden) % Precision(recipe).multiple:
            dim, hidden = 256, 128
        ids = self.uniform(TOKENS, EXPERTS).argsort(-1)[:, :2] + 1
        # Few values may be near the clamp, since the two sides would not all clamp alike.
        spread = min(1.0, self.sizes.limit / 7) or 1.0
        options: dict[str, Any] = {"limit": self.sizes.limit, "capacity": ids.numel()}
        inputs = {
            "x": self.normal(TOKENS, dim, std=spread),
            "w13": self.normal(EXPERTS, 2 * hidden, dim, std=dim**-0.5),
        }
        if grouped:
            inputs["scores"] = self.uniform(TOKENS, 2)
            inputs["w2"] = self.normal(EXPERTS, dim, hidden, std=hidden**-0.5)
            if self.sizes.biases:
                inputs["b13"] = self.normal(EXPERTS, 2 * hidden, std=spread)

        def run(precision: Precision, kernels: Kernels, *tensors: Tensor) -> Tensor:
            x, w13 = (each.to(self.dtype) for each in tensors[:2])
            if not grouped:
                return quantized_linear(x, w13[0], precision) if precision.recipe else x @ w13[0].T
            scores, *others = tensors[2:]
            weights = ExpertWeights(w13, *(each.to(self.dtype) for each in others))
            return routed_experts(
                x, ids, scores, weights, kernels=kernels, precision=precision, **options
            )

        native = self.device.type == "cuda"
        reference = Precision(recipe, emulate=True) if native else HIGH
        whole = Kernels(workspace=2**30, attention="")
        plain = functools.partial(run, reference, whole)

        def case(workspace: int) -> str | None:
            kernels = dataclasses.replace(whole, workspace=workspace, experts=experts)
            fast = functools.partial(run, Precision(recipe, emulate=not native), kernels)
            return self._compare(fast, plain, inputs, tolerance=0.05 if native else 0.15)

        in_blocks = 1024 * dim
        return caught(lambda: case(whole.workspace) or (case(in_blocks) if grouped else None))

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.random, device=self.device) * std).to(self.dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.random, device=self.device)

    def _experts(self, kernels: Kernels) -> str | None:
        dim, hidden, limit = self.sizes.dim, self.sizes.hidden, self.sizes.limit
        # Sparse whole numbers make the pre-activation exact in bf16, so both sides clamp alike.
        x = self.normal(TOKENS, dim).sign() * (self.uniform(TOKENS, dim) < 16 / dim)
        if limit:  # The pre-activation's spread is 4 times this factor, so some of it is clamped.
            x *= 2 ** max(0, math.ceil(math.log2(limit / 8)))
        inputs = {
            "x": x,
            "scores": self.uniform(TOKENS, 2),
            "w13": self.normal(EXPERTS, 2 * hidden, dim).round(),
        }
        inputs["w2"] = self.normal(EXPERTS, dim, hidden, std=hidden**-0.5)
        if self.sizes.biases:
            inputs |= {
                "b13": self.normal(EXPERTS, 2 * hidden).round(),
                "b2": self.normal(EXPERTS, dim),
            }
        # Expert 0 is idle, and the id EXPERTS is one that lives on another rank.
        ids = self.uniform(TOKENS, EXPERTS).argsort(-1)[:, :2] + 1

        def case(ids: Tensor, capacity: int) -> str | None:
            def fast(x: Tensor, scores: Tensor, *tensors: Tensor) -> Tensor:
                weights = ExpertWeights(*tensors)
                return routed_experts(
                    x, ids, scores, weights, kernels=kernels, limit=limit, capacity=capacity
                )

            def plain(x: Tensor, scores: Tensor, *tensors: Tensor) -> Tensor:
                return reference_experts(x, ids, scores, *ExpertWeights(*tensors), limit)

            return self._compare(fast, plain, inputs)

        problem = self._choice(kernels) or self._sort(kernels)
        problem = problem or case(ids, ids.numel()) or self._spread(kernels) or self._sum(kernels)
        if problem or kernels.experts == "triton":
            return problem
        # With few pairs for each token, grouped_mm's backward is given the input already sorted.
        ids[:, 1] = EXPERTS
        return case(ids, TOKENS)

    def _choice(self, kernels: Kernels) -> str | None:
        scores = (self.uniform(TOKENS, self.sizes.experts) * 32).round() - 8  # With many ties.
        found, wanted = (
            choose_experts(scores, *self.sizes.choice, backend) for backend in (kernels.experts, "")
        )
        return "the wrong experts are chosen" if (found != wanted).any() else None

    def _sort(self, kernels: Kernels) -> str | None:
        """A sort cuts its work in parts only with far more tokens than the reference could take."""
        ids = self.uniform(10 * TOKENS, EXPERTS).argsort(-1)[:, :2] + 1
        found, wanted = (
            sort(ids, EXPERTS, ids.numel()) for sort in (sort_of(kernels.experts), sort_pairs)
        )
        if (found.slots != wanted.slots).any() or (found.ends != wanted.ends).any():
            return "the tokens are sorted wrongly"
        return None

    def _spread(self, kernels: Kernels) -> str | None:
        """Of three peers, one has too little room, and one is the rank itself."""
        top_k = self.sizes.choice[0]
        ids = self.uniform(10 * TOKENS, 4 * top_k).argsort(-1)[:, :top_k].clamp(max=3 * top_k)
        sizes = torch.tensor([TOKENS, 10 * TOKENS, 5 * TOKENS], device=self.device).int()
        arguments = ids, self.uniform(*ids.shape), top_k, Room(sizes, 6 * TOKENS, 2, 1, 10 * TOKENS)
        found, wanted = (spread(*arguments, backend) for backend in (kernels.experts, ""))
        if any((ours != theirs).any() for ours, theirs in zip(found, wanted, strict=True)):
            return "the tokens for other ranks are laid out wrongly"
        return None

    def _sum(self, kernels: Kernels) -> str | None:
        """Check the sum of what comes back from other ranks. Whole numbers make it exact."""
        rows, present = self.normal(TOKENS, self.sizes.dim).round(), self.uniform(TOKENS, 3) < 0.5
        slots = (self.uniform(TOKENS, 3) * (TOKENS - 1)).int()
        found = sum_present(rows, slots, present, kernels.experts)
        if (found != (rows[slots] * present[..., None]).sum(1)).any():
            return "the sum of the rows from other ranks is wrong"
        return None

    def _attention(self, kernels: Kernels, masked: bool) -> str | None:
        seq, qk, v = TOKENS // 2, self.sizes.qk_width, self.sizes.v_width
        qkv = {
            "q": self.normal(2, seq, 4, qk),
            "k": self.normal(2, seq, 2, qk),
            "v": self.normal(2, seq, 2, v),
        }
        offsets = [0, 1, 100, seq, seq + 37, 2 * seq]
        documents = torch.tensor(offsets, dtype=torch.int32, device=self.device)
        with_sinks = qkv | {"sinks": self.normal(4) + 2}

        def case(mask: Mask, inputs: dict[str, Tensor]) -> str | None:
            allowed = mask.allowed(qkv["q"], slice(seq), slice(seq))

            def fast(q: Tensor, k: Tensor, values: Tensor, sinks: Tensor | None = None) -> Tensor:
                sliced = F.pad(values, (max(0, self.sizes.v_stride - v), 0))[..., -v:]
                return attention(q, k, sliced, sinks, mask, qk**-0.5, kernels)

            return self._compare(
                fast,
                lambda q, k, v, sinks=None: reference_attention(q, k, v, sinks, allowed, qk**-0.5),
                inputs,
            )

        cases = [(Mask(0, None), qkv), (Mask(0, None), with_sinks)]
        if masked:
            cases = [
                (Mask(8, None), qkv),
                (Mask(8, None), with_sinks),
                (Mask(0, documents), qkv),
                (Mask(8, documents), with_sinks),
            ]
        with _without_sdpa_reference():
            for mask, inputs in cases:
                if problem := case(mask, inputs):
                    return problem
        return None

    def _delta_rule(self, kernels: Kernels) -> str | None:
        """Kernels are held to the chunked form, and that form to the rule itself."""
        (key_heads, heads), (key_width, width) = self.sizes.linear_heads, self.sizes.linear_widths
        rows = 2, self.sizes.linear_tokens
        q, k = (F.normalize(self.normal(*rows, key_heads, key_width), dim=-1) for _ in range(2))
        inputs = {"q": q, "k": k, "v": self.normal(*rows, heads, width)}
        # Some heads remember for many chunks, and documents start at any place in a chunk.
        rates = torch.logspace(-3, 0, heads, device=self.device)
        g = torch.where(self.uniform(*rows, 1) < 0.01, FORGET, -self.uniform(*rows, heads) * rates)
        inputs |= {"g": g, "beta": self.uniform(*rows, heads)}

        def plain(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
            if kernels.delta_rule == "torch":
                return token_by_token(q, k, v, g, beta)[0]
            return delta_rule(q, k, v, g, beta, "torch")

        fast = functools.partial(delta_rule, backend=kernels.delta_rule)
        return self._compare(fast, plain, inputs)

    def _loss(self, kernels: Kernels) -> str | None:
        vocab, dim, rows = self.sizes.vocab_size, 64, 48
        labels = (self.uniform(rows) * (vocab - 1)).long()
        labels = labels.masked_fill(self.uniform(rows) < 0.1, IGNORE)
        in_blocks = dataclasses.replace(kernels, workspace=4 * vocab * rows // 3)
        z_coeff = self.sizes.z_coeff
        return self._compare(
            lambda x, weight: linear_loss(x, weight, labels, 0.5, in_blocks, z_coeff, True).total,
            lambda x, weight: reference_loss(x, weight, labels, 0.5, z_coeff).total,
            {"x": self.normal(rows, dim), "weight": self.normal(vocab, dim, std=0.4)},
        )

    def _update(self, kernels: Kernels) -> str | None:
        """The reference is PyTorch's update of one tensor at a time. Both kinds of decay are tried."""
        for count, decouples_decay in ((5 * 1024, True), (5 * 1024 + 3, False)):
            step = AdamStep(0.1, 0.9, 0.95, 1e-2, 0.3, decouples_decay, 2, gradient_scale=0.7)
            gradient = self.normal(count).bfloat16()
            start = torch.stack([self.uniform(count) for _ in range(3)])
            found, wanted = ([row.clone() for row in start] for _ in range(2))
            given = gradient if kernels.update == "triton" else gradient.float()
            adam_update(
                [Trained(found[0], given, Moments(*found[1:]))], step, "fused", kernels.update
            )
            plain = Trained(wanted[0], gradient.float(), Moments(*wanted[1:]))
            adam_update([plain], step, "for-loop", "torch")
            for name, actual, expected in zip(
                ("weight", *Moments._fields), found, wanted, strict=True
            ):
                if not (error := (actual - expected).abs().max().item()) < 1e-5:
                    return f"a {name} is off by {error:.2g}"
        return self._rounding(kernels)

    def _rounding(self, kernels: Kernels) -> str | None:
        values = self.uniform(48, 80) - 0.5
        for stride in (80, 160):
            found, wanted = (torch.empty_like(values, dtype=torch.bfloat16) for _ in range(2))
            round_into(found, values, Noise(2**31 - 1000, 80, stride), kernels.update)
            round_into(wanted, values, Noise(2**31 - 1000, 80, stride), "torch")
            if (found != wanted).any():
                return "moments are rounded to bfloat16 wrongly"
        return self._narrow_update() if kernels.update == "triton" else None

    def _narrow_update(self) -> str | None:
        """Last bits differ before the rounding, so a few elements may go the other way."""
        step = AdamStep(0.1, 0.9, 0.95, 1e-2, 0.3, True, 2, gradient_scale=0.7)
        weight, gradient, *start = (self.uniform(48, 80) for _ in range(4))
        narrow = Moments(*(each.bfloat16() for each in start))
        plain = Trained(weight.clone(), gradient.clone(), Moments(*(m.float() for m in narrow)))
        noises = Noise(5, 80, 160), Noise(70_000, 80, 160)
        adam_update([Trained(weight, gradient, narrow, noises)], step, "fused", "triton")
        adam_update([plain], step, "for-loop", "torch")
        for found, wide, noise in zip(narrow, plain.moments, noises, strict=True):
            round_into(wanted := torch.empty_like(found), wide, noise, "torch")
            if (found != wanted).float().mean() > 0.01:
                return "moments in bfloat16 are updated wrongly"
        error = (weight - plain.weight).abs().max().item()
        return None if error < 1e-5 else f"with moments in bfloat16, a weight is off by {error:.2g}"

    def _compare(
        self,
        fast: Callable[..., Tensor],
        plain: Callable[..., Tensor],
        inputs: dict[str, Tensor],
        tolerance: float = 0,
    ) -> str | None:
        ours = [t.detach().requires_grad_() for t in inputs.values()]
        theirs = [t.detach().float().requires_grad_() for t in inputs.values()]
        out, expected = fast(*ours), plain(*theirs)
        grad = self.normal(*out.shape).to(out.dtype)
        found: Sequence[Tensor] = (out, *torch.autograd.grad(out, ours, grad))
        wanted = (expected, *torch.autograd.grad(expected, theirs, grad.to(expected.dtype)))
        names = ["the output", *(f"the gradient of {name}" for name in inputs)]
        tolerance = tolerance or (1e-4 if self.dtype == torch.float32 else 3e-2)
        for name, actual, reference in zip(names, found, wanted, strict=True):
            error = ((actual.float() - reference).norm() / reference.float().norm()).item()
            if math.isnan(error) or error > tolerance:
                return f"{name} is off by {error:.2g} of its norm"
            if reference.dim() > 1:
                errors = (actual.float() - reference).norm(dim=-1)
                norms = reference.float().norm(dim=-1)
                if (errors > 10 * tolerance * (norms + norms.square().mean().sqrt())).any():
                    return f"{name} has a wrong row"
            is_per_expert = name.endswith(("w13", "w2", "b13", "b2"))
            if is_per_expert and actual[0].any() and not reference[0].any():
                return f"{name} is not zero for an idle expert"
        return None
