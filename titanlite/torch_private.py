"""Every private name of PyTorch that titanlite uses. All of them exist in releases 2.11 to 2.14.

A new release can break this file, and should break no other. The compiler and torch.distributed
are imported inside the functions that need them, because most callers need neither.
"""

import contextlib
import functools
import logging
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch._library.custom_ops import OPDEFS
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

# Kernels

aten = torch.ops.aten
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
scaled_mm: Callable[..., Tensor] = torch._scaled_mm
scaled_grouped_mm: Callable[..., Tensor] = torch._scaled_grouped_mm
grouped_mm_op = aten._grouped_mm.default
item_op = aten._local_scalar_dense.default
# Unlike the public attention call, these return the log-sum-exp and take it back.
cpu_flash_forward = aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash_forward = aten._flash_attention_forward
cuda_flash_backward = aten._flash_attention_backward
cudnn_attention_forward = aten._scaled_dot_product_cudnn_attention
cudnn_attention_backward = aten._scaled_dot_product_cudnn_attention_backward
SDPA_OPS = (
    cpu_flash_forward.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
)


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


# Autograd


def version_of(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return tensor._version


def saved_tensors_hooks_in_effect() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def after_backward(callback: Callable[[], None]) -> None:
    """Call this during backward, to have `callback` run when that ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_gradient_of_any_dtype(weight: Tensor, gradient: Tensor) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        weight.grad_dtype = None
    weight.grad = gradient


def has_hooks(module: nn.Module) -> bool:
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks) > 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


# The compiler


def with_compiler_settings(graph: Callable[..., Any], most_variants: int) -> Callable[..., Any]:
    """Make `graph` compile its backward with its forward, so that a failure comes at once."""
    from torch._inductor import config as inductor_config

    partitioning = {"force_non_lazy_backward_lowering": True}
    if torch.__version__ < "2.13":
        # It would keep SwiGLU's result, which we ask to have remade: 7 GiB in Llama 3 8B.
        partitioning["ban_recompute_materialized_backward"] = False
    more_variants = torch._dynamo.config.patch(recompile_limit=most_variants)
    # It would move the shared experts out from under the tokens' transfer.
    lowering: dict[str, Any] = {"reorder_for_peak_memory": False}
    if hasattr(inductor_config, "max_complex_pointwise_cat_inputs"):  # PyTorch 2.11 fixes it at 8.
        # It would make a merged matmul's gradient in a kernel of its own, which reads its inputs
        # once for each part.
        lowering |= {"max_pointwise_cat_inputs": 1, "max_complex_pointwise_cat_inputs": 1}
    for_inductor = inductor_config.patch(lowering)
    return more_variants(for_inductor(torch._functorch.config.patch(partitioning)(graph)))


def is_compile_error(error: Exception) -> bool:
    """Whether torch.compile failed before it ran anything. Not all such errors share a class."""
    frames = traceback.extract_tb(error.__traceback__)
    while_compiling = any(frame.filename.endswith("_dynamo/convert_frame.py") for frame in frames)
    known = torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit
    return while_compiling or isinstance(error, known)


def graphs_compiled() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def mark_length_dynamic(tensor: Tensor) -> None:
    torch._dynamo.mark_dynamic(tensor, 0)


def mark_static_address(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


@functools.cache
def silence_checkpoint_policy_warning() -> None:
    """Compiled, a checkpoint's policy warns of in-place operators, whether or not there are any."""
    logging.getLogger("torch._higher_order_ops.wrap").addFilter(
        lambda record: "context_fn is passed" not in record.getMessage()
    )


# The CUDA allocator


def allocator_settings() -> str:
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def record_memory_history(entries: int) -> None:
    torch.cuda.memory._record_memory_history(max_entries=entries)


def dump_memory_snapshot(file: str) -> None:
    torch.cuda.memory._dump_snapshot(file)


# torch.distributed


def functional_collectives() -> Any:
    """Return the collectives that can be compiled, and kept by activation checkpointing."""
    import torch.distributed._functional_collectives  # This registers their fake kernels.

    return torch.ops._c10d_functional


def shard_size_and_offset(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Locate this rank's shard of a DTensor, as torch.distributed.checkpoint does."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )


def remove_fsdp_forward_hooks(module: nn.Module) -> None:
    """After this, calling the module neither gathers nor frees its weights."""
    state = module._get_fsdp_state()  # type: ignore[operator]
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()


def fsdp_weights(root: nn.Module) -> dict[nn.Module, Any]:
    """For each module under `root`, return FSDP's record of its `weight`, with that one's group."""
    found = {}
    for module in root.modules():
        state: Any = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in groups or filter(None, [getattr(state, "_fsdp_param_group", None)]):
            for held in group.fsdp_params:
                if (
                    held._module_info.param_name == "weight"
                    and not held._module_info.shared_modules
                ):
                    found[held._module_info.module] = group, held
    return found


def fsdp_gathers_together_unpadded(weights: list[Any]) -> bool:
    """A group of one rank gathers nothing, and copies each weight in a way of its own."""
    group = weights[0][0]
    ranks = getattr(group.mesh_info, "shard_mesh_size", 1)
    return ranks > 1 and all(
        theirs is group and held.fsdp_placement.dim == 0 and held._orig_size[0] % ranks == 0
        for theirs, held in weights
    )


def fsdp_gathered_size(weight: Any) -> int:
    return weight[1]._orig_size.numel()


def set_fsdp_gather_buffer(weight: Any, buffer: Any, index: int) -> None:
    """Have FSDP gather a weight into `buffer.piece(index, ...)`, and not into a tensor of its own."""
    held, make_parameter = weight[1], weight[1].init_unsharded_param

    def init_outputs(sizes: Any, dtypes: Any, ranks: int, device: Any, *_: Any, **__: Any) -> None:
        if not held.all_gather_outputs:
            held.all_gather_outputs = [buffer.piece(index, dtypes[0], device)]

    def init_parameter() -> None:
        is_first = not hasattr(held, "_unsharded_param")
        make_parameter()
        if not buffer.is_allocated():
            raise RuntimeError(
                f"the FSDP of PyTorch {torch.__version__} has resized a shared buffer"
            )
        if is_first:  # FSDP takes the weight to be at the start of its storage.
            plain = getattr(held._unsharded_param, "_local_tensor", held._unsharded_param)
            plain.data = held.all_gather_outputs[0].view(held._orig_size)

    held.init_all_gather_outputs, held.init_unsharded_param = init_outputs, init_parameter
    held.alloc_all_gather_outputs = buffer.allocate


def fsdp_phases() -> tuple[type, dict[str, bool]]:
    """Return FSDP's group class, and for each method that allocates, whether it gathers weights."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    return FSDPParamGroup, {"unshard": True, "wait_for_unshard": True, "post_backward": False}


def dcp_place(file: str, offset: int, length: int) -> Any:
    """Return torch.distributed.checkpoint's record of where a shard lies."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def start_all_gather(whole: Tensor, part: Tensor, group: Any) -> Any:
    """Later releases have new names for this and the next, and warn of the old ones."""
    dist: Any = torch.distributed
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(whole, part, group=group, async_op=True)


def start_reduce_scatter(part: Tensor, whole: Tensor, group: Any) -> Any:
    dist: Any = torch.distributed
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(part, whole, group=group, async_op=True)


def collectives_started(group: Any) -> int:
    return group._get_sequence_number_for_group()


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    c10d = torch.distributed.distributed_c10d
    # It has a public name from 2.14 on, where the private one warns.
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def process_group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def fake_store() -> Any:
    """Return the store of a process group whose backend is "fake", and register that backend."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


# Dispatch modes and fake tensors

TorchDispatchMode = _python_dispatch.TorchDispatchMode
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
as_meta_tensors = fake_tensor.in_kernel_invocation_manager
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether the operator runs as other operators. SiLU's backward has a kernel of its own too."""
    has = op.has_kernel_for_dispatch_key
    return op.namespace == "aten" and has(_COMPOSITE) and not has(torch._C.DispatchKey.CPU)


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


@contextlib.contextmanager
def body_of(custom_op: Any) -> Iterator[Callable[..., Any]]:
    """Yield a custom op's Python function, with the dispatch keys that it would run under."""
    with torch.overrides.enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd():
        yield OPDEFS[custom_op.name()]._init_fn


def rng_wrappers() -> tuple[Any, Any]:
    """Return the operators that save and restore the generator around a recomputed operator."""
    from torch._prims import rng_prims

    return rng_prims.run_and_save_rng_state, rng_prims.run_with_rng_state


def register_partitioned_backend(name: str, run: Callable[[Any, list[Any]], Any]) -> None:
    """Register a backend that splits forward from backward as Inductor does.

    `run(graph, inputs)` runs either half. It may empty `inputs`, to free each one early.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    def compile_half(graph: Any, _: Any) -> Any:
        half: Any = functools.partial(run, graph)
        half._boxed_call = True
        return half

    def backend(graph: Any, inputs: list[Any]) -> Any:
        partition = functools.partial(min_cut_rematerialization_partition, compiler="inductor")
        return aot_autograd(
            fw_compiler=compile_half,
            partition_fn=partition,
            decompositions=select_decomp_table(),
            keep_inference_input_mutations=True,
        )(graph, inputs)

    torch._dynamo.register_backend(backend, name=name)
