"""torchtitan's keys that are not in our schema: older spellings, hints, and features we lack."""

from typing import Any

_PARALLELISM = (
    "data_parallel_replicate_degree",
    "data_parallel_shard_degree",
    "fsdp_reshard_after_forward",
    "tensor_parallel_degree",
    "disable_loss_parallel",
    "enable_async_tensor_parallel",
    "enable_compiled_autograd",
    "context_parallel_degree",
    "context_parallel_rotate_method",
    "expert_parallel_degree",
    "pipeline_parallel_degree",
    "pipeline_parallel_schedule",
    "pipeline_parallel_schedule_csv",
    "pipeline_parallel_split_points",
    "pipeline_parallel_microbatches",
)
_FLOAT8 = (
    "enable_fsdp_float8_all_gather",
    "precompute_float8_dynamic_scale_for_fsdp",
    "force_recompute_fp8_weight_in_bwd",
    "recipe_name",
    "filter_fqns",
)
_MX = ("recipe_name", "filter_fqns", "mxfp8_dim1_cast_kernel_choice")

RENAMED = {
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
    "training.warmup_steps": "lr_scheduler.warmup_steps",
    "training.seed": "debug.seed",
    "training.deterministic": "debug.deterministic",
    "training.debug_moe_force_load_balance": "debug.moe_force_load_balance",
    "training.data_parallel_degree": "parallelism.data_parallel_shard_degree",
    "lr_scheduler.lr_min": "lr_scheduler.min_lr_factor",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "checkpoint.model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.last_save_in_safetensors_format": "checkpoint.last_save_in_hf",
    "checkpoint.initial_load_model_weights_only": "checkpoint.initial_load_model_only",
    "model.tokenizer_path": "model.hf_assets_path",
    "float8.moe_fqns": "quantize.grouped_mm.float8.fqns",
    "float8.moe_fqns_prototype": "quantize.grouped_mm.float8.fqns",
    "mx.moe_fqns_prototype": "quantize.grouped_mm.mx.fqns",
    "float8.emulate": "quantize.emulate",
    "quantize.linear.float8.emulate": "quantize.emulate",
    "experimental.custom_import": "job.plugins",
    "job.custom_import": "job.plugins",
    "job.print_args": "job.print_config",
    "validation.enabled": "validation.enable",
    "memory_estimation.enabled": "memory_estimation.enable",
    **{
        f"{old}.{k}": f"parallelism.{k}"
        for old in ("training", "experimental")
        for k in _PARALLELISM
    },
    **{f"float8.{k}": f"quantize.linear.float8.{k}" for k in _FLOAT8},
    **{f"quantize.dense.float8.{k}": f"quantize.linear.float8.{k}" for k in _FLOAT8},
    **{f"mx.{k}": f"quantize.linear.mx.{k}" for k in _MX},
}

# Each older switch maps to the key that replaced it, and that key's values for on and for off.
SWITCHES: dict[str, tuple[str, Any, Any]] = {
    "optimizer.fused": ("optimizer.implementation", "fused", "foreach"),
    "metrics.enable_color_printing": ("metrics.disable_color_printing", False, True),
    "metrics.rank_0_only": ("metrics.save_for_all_ranks", False, True),
    "float8.enable_float8_linear": ("model.converters", ["quantize.linear.float8"], []),
}

# These keys cannot change results and are not needed here. Each maps to its default.
HINTS: dict[str, Any] = {
    "job.use_for_integration_test": False,
    "training.gc_debug": False,
    **{
        f"{section}.dataloader.{key}": default
        for section in ("training", "validation")
        for key, default in {
            "num_workers": 0,
            "persistent_workers": False,
            "pin_memory": False,
            "prefetch_factor": None,
        }.items()
    },
    "parallelism.disable_loss_parallel": False,
    "parallelism.enable_async_tensor_parallel": False,
    "parallelism.enable_compiled_autograd": False,
    "parallelism.pipeline_parallel_expert_parallel_overlap": True,
    "parallelism.pipeline_parallel_first_stage_less_layers": 1,
    "parallelism.pipeline_parallel_last_stage_less_layers": 1,
    "parallelism.context_parallel_load_balancer": "headtail",
    "parallelism.context_parallel_rotate_method": "allgather",
    "parallelism.expert_parallel_comm_backend": "standard",
    "checkpoint.initial_load_in_hf_quantized": False,
    "checkpoint.enable_ft_dataloader_checkpoints": True,
    "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": ["moe.router.gate"],
    "activation_checkpoint.early_stop": False,
    "activation_checkpoint.memory_budget": 0.5,
    "activation_checkpoint.visualize_memory_budget_pareto": False,
    "activation_checkpoint.preserve_rng_state": True,
    "activation_checkpoint.determinism_check": "default",
    "activation_checkpoint.debug": False,
    "quantize.linear.float8.enable_fsdp_float8_all_gather": False,
    "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": False,
    "quantize.linear.float8.force_recompute_fp8_weight_in_bwd": False,
    "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice": "triton",
    "mx.use_fp8_dim1_cast_triton_kernel": True,
    "comm.trace_buf_size": 20000,
    "comm.save_traces_folder": "comm_traces",
    "comm.save_traces_file_prefix": "rank_",
    "memory_estimation.disable_fake_mode": False,
}

# These keys are for features that we lack. Each maps to the only value that is accepted.
LACKING: dict[str, Any] = {
    "job.custom_config_module": "",
    "experimental.custom_args_module": "",
    "model.norm_type": "rmsnorm",
    "optimizer.early_step_in_backward": False,
    "training.mixed_precision_reduce": "float32",
    "parallelism.expert_tensor_parallel_degree": 1,
    "parallelism.module_fqns_per_model_part": None,
    "parallelism.pipeline_parallel_split_points": [],
    "parallelism.pipeline_parallel_schedule_csv": "",
    "parallelism.pipeline_parallel_microbatches": None,
    "checkpoint.exclude_from_loading": [],
    "checkpoint.interval_type": "steps",
    "checkpoint.create_seed_checkpoint": False,
    "memory_estimation.enable": False,
    "fault_tolerance.enable": False,
    "fault_tolerance.process_group": "gloo",
    "fault_tolerance.process_group_timeout_ms": 10000,
    "fault_tolerance.replica_id": 0,
    "fault_tolerance.group_size": 0,
    "fault_tolerance.min_replica_size": 1,
    "fault_tolerance.semi_sync_method": None,
    "fault_tolerance.sync_steps": 5,
    "fault_tolerance.should_quantize": False,
    "fault_tolerance.fragment_sync_delay": 0,
    "fault_tolerance.fragment_update_alpha": 0.0,
}
