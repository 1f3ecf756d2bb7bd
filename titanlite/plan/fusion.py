"""A torch.compile backend that allocates what Inductor's code would, and computes nothing.

PyTorch's own partitioner decides what backward keeps. Fusion is then modelled: the result of an
elementwise operator takes no memory if only other such operators and reductions read it.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from titanlite import torch_private

BACKEND = "titanlite_plan"
# Inductor computes these inside other kernels too, though PyTorch does not tag them as pointwise.
INDEXING = {"convert_element_type", "cat", "constant_pad_nd", "gather", "index", "clone", "copy"}
INDEXING |= {"full", "iota", "scalar_tensor", "slice_scatter", "select_scatter", "_unsafe_view"}
REDUCTIONS = {"sum", "mean", "amax", "amin", "any", "max"}


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False)


def _is_elementwise(node: Node) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    mutates = _name(node).endswith("_")
    return (tagged or _name(node) in INDEXING) and not mutates and _has_fixed_size(node)


def _has_fixed_size(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and isinstance(value.numel(), int)


def _is_generated(node: Node) -> bool:
    """Whether Inductor writes this node's kernel, and does not call PyTorch's."""
    return _is_elementwise(node) or (_name(node) in REDUCTIONS and _has_fixed_size(node))


def _only_fused_readers(node: Node) -> bool:
    return all(
        _only_fused_readers(user)
        if _is_view(user)
        else _is_generated(user) or _name(user) == "copy_"
        for user in node.users
    )


def _run(module: GraphModule, inputs: list[Any]) -> Any:
    """It takes `inputs` out of the list, as Inductor does, so that each is freed after its use."""
    some = next(each for each in inputs if isinstance(each, Tensor) and each.is_floating_point())
    allocate = some.new_empty(0).new_empty_strided
    del some
    values: dict[Node, Any] = {}
    fused: set[Node] = set()
    readers_left = {node: len(node.users) for node in module.graph.nodes}
    for node in module.graph.nodes:
        sources = node.all_input_nodes
        if node.op == "placeholder":
            values[node] = inputs.pop(0)
        elif node.op == "get_attr":
            values[node] = getattr(module, str(node.target))
        elif node.op == "output":
            return map_arg(node.args[0], values.__getitem__)
        elif (_is_elementwise(node) and _only_fused_readers(node)) or (
            _is_view(node) and sources[0] in fused
        ):
            fused.add(node)
            values[node] = [values[source] for source in sources]  # Its readers read these.
        elif _name(node) == "copy_":
            values[node] = values[sources[0]]
        elif _is_generated(node):
            like = node.meta["val"]
            values[node] = allocate(like.shape, like.stride(), dtype=like.dtype)
        else:
            values[node] = _call(node, values)
        for source in sources:
            readers_left[source] -= 1
        for each in (*sources, node):
            if not readers_left[each]:
                del values[each]


def _call(node: Node, values: dict[Node, Any]) -> Any:
    target: Any = node.target
    args: Any = map_arg(node.args, values.__getitem__)
    kwargs: Any = map_arg(node.kwargs, values.__getitem__)
    # Recomputed attention could have dropout, so it comes wrapped with the generator's state.
    run_and_save_rng_state, run_with_rng_state = torch_private.rng_wrappers()
    if target is run_and_save_rng_state:
        return torch.empty(0), operator.call(*args, **kwargs)
    if target is run_with_rng_state:
        return operator.call(*args[1:], **kwargs)
    return target(*args, **kwargs)


torch_private.register_partitioned_backend(BACKEND, _run)
