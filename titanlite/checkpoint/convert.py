"""Converts tensors between our layout and another format's, by a family's rules."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from titanlite.errors import UserError
from titanlite.models.family import Rule, Share
from titanlite.nn.init import Region


class Tensors(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str, region: Region) -> Tensor: ...


def their_shapes(rule: Rule, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Return the names and shapes that our tensor of `shape` has in their format."""
    if share := rule.share:
        return {rule.theirs[0]: (share.groups * sum(share.sizes), *shape[1:])}
    return {name: tuple(t.shape) for name, t in to_theirs(rule, torch.empty(shape, device="meta"))}


def section_of(whole: Tensor, share: Share) -> Tensor:
    """Return a view of our rows in their tensor, as [groups, rows, ...]."""
    return whole.unflatten(0, (share.groups, -1)).split(list(share.sizes), 1)[share.section]


class Joiner:
    """Converts our tensors in turn. One of theirs that holds several comes with the last of those."""

    def __init__(self) -> None:
        self.waiting: dict[str, dict[int, Tensor]] = {}

    def to_theirs(self, rule: Rule, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if (share := rule.share) is None:
            yield from to_theirs(rule, tensor)
            return
        name = rule.theirs[0]
        sections = self.waiting.setdefault(name, {})
        sections[share.section] = tensor.unflatten(0, (share.groups, -1))
        if len(sections) == len(share.sizes):
            del self.waiting[name]
            yield name, torch.cat([sections[n] for n in sorted(sections)], 1).flatten(0, 1)


def to_theirs(rule: Rule, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if "#" in rule.theirs[0]:
        for expert, part in enumerate(tensor):
            yield from to_theirs(_for_expert(rule, expert), part)
        return
    if rule.interleaved:
        tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    parts = tensor.chunk(len(rule.theirs), -2) if len(rule.theirs) > 1 else [tensor]
    for name, part in zip(rule.theirs, parts, strict=True):
        yield name, part.mT if rule.transposed else part


def from_theirs(rule: Rule, tensors: Tensors, shape: tuple[int, ...], region: Region) -> Tensor:
    """Return `region` of our tensor of `shape`, reading no more of theirs than that takes."""
    if "#" in rule.theirs[0]:
        experts = range(region[0].start, region[0].stop)
        return torch.stack(
            [from_theirs(_for_expert(rule, e), tensors, shape[1:], region[1:]) for e in experts]
        )
    if share := rule.share:
        return torch.cat(
            [tensors.read(rule.theirs[0], (rows, *region[1:])) for rows in _runs(share, region[0])]
        )

    def read(name: str, part: Region) -> Tensor:
        if rule.transposed:
            return tensors.read(name, (*part[:-2], part[-1], part[-2])).mT
        return tensors.read(name, part)

    # Our tensor is made of equal sections, such as the gate's rows and then the up projection's.
    sections = 2 if rule.interleaved else len(rule.theirs)
    if sections == 1:
        return read(rule.theirs[0], region)
    axis = 1 if rule.interleaved else len(shape) - 2
    size, pieces = shape[axis] // sections, []
    if rule.interleaved and region[1] == slice(0, shape[1]):
        return read(rule.theirs[0], region).unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
    for section in range(sections):
        start = max(region[axis].start - section * size, 0)
        stop = min(region[axis].stop - section * size, size)
        if start >= stop:
            continue
        if rule.interleaved:
            both = read(rule.theirs[0], (region[0], slice(2 * start, 2 * stop), *region[2:]))
            pieces.append(both[:, section::2])
        else:
            part = (*region[:axis], slice(start, stop), *region[axis + 1 :])
            pieces.append(read(rule.theirs[section], part))
    return torch.cat(pieces, axis)


def _runs(share: Share, ours: slice) -> Iterator[slice]:
    """Yield the runs of their rows that hold those rows of ours."""
    size, before = share.sizes[share.section], sum(share.sizes[: share.section])
    for group in range(share.groups):
        start, stop = max(ours.start - group * size, 0), min(ours.stop - group * size, size)
        if start < stop:
            first = group * sum(share.sizes) + before
            yield slice(first + start, first + stop)


def check_shapes(expected: Mapping[str, tuple[int, ...]], tensors: Tensors, where: object) -> None:
    problems = [
        f"{name} is {list(tensors.shapes[name]) if name in tensors.shapes else 'missing'}, and the "
        f"model needs {list(shape)}"
        for name, shape in expected.items()
        if tensors.shapes.get(name) != shape
    ]
    if problems:
        lines = [f"{where} does not fit the model:", *problems[:4]]
        if len(problems) > 4:
            lines.append(f"and {len(problems) - 4} more.")
        lines.append("Make model.flavor and model.args describe those weights.")
        raise UserError("\n".join(lines))


def _for_expert(rule: Rule, expert: int) -> Rule:
    return rule._replace(theirs=tuple(name.replace("#", str(expert)) for name in rule.theirs))
