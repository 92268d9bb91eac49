"""The table of all that we use of other libraries' private names, and all that we replace.

Each feature's entries are checked together, before any is used or patched: see `features`. A test
keeps private names out of the other modules unless they are listed here.
"""

from fsdp_lowbit_state.compat.features import Feature, Library

TORCH = Library("torch", "2.9", "2.16")
_DCP, _FSDP = "torch.distributed.checkpoint", "torch.distributed.fsdp"

NESTED = Feature(TORCH, "nested state")
_PYTREE = "torch has no public pytree module.", "pytorch/pytorch#65761"
tree_leaves = NESTED.add("torch.utils._pytree:tree_leaves", *_PYTREE)
tree_leaves_with_path = NESTED.add("torch.utils._pytree:tree_leaves_with_path", *_PYTREE)
tree_map_only = NESTED.add("torch.utils._pytree:tree_map_only", *_PYTREE)

OPTIMIZERS = Feature(TORCH, "make_fsdp_checkpointable", needs=NESTED)
torch_adam = OPTIMIZERS.add(
    "torch.optim:Adam",
    "An optimizer's hooks can be registered, but not listed or run.",
    members="_optimizer_step_post_hooks _optimizer_state_dict_pre_hooks "
    "_optimizer_state_dict_post_hooks _optimizer_load_state_dict_pre_hooks "
    "_optimizer_load_state_dict_post_hooks",
)
OPTIMIZERS.add(
    "torch.distributed.tensor:DTensor", "As for TensorMeta.", members="_spec _local_tensor"
)
tensor_meta = OPTIMIZERS.add(
    "torch.distributed.tensor._dtensor_spec:TensorMeta", "from_local would move a shard to the GPU."
)
local_shape_and_offset = OPTIMIZERS.add(
    "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
    "Tells where a shard lies, as DCP sees it.",
)
_SPARSE = "The public methods need a coalesced tensor, whose sums would round in another order."
sparse_indices = OPTIMIZERS.add("torch:Tensor._indices", _SPARSE)
sparse_values = OPTIMIZERS.add("torch:Tensor._values", _SPARSE)
OPTIMIZERS.add("torch:Tensor", "Its hooks cannot be listed.", members="_post_accumulate_grad_hooks")

NAMES = Feature(TORCH, "naming parameters")
get_fqns = NAMES.add(f"{_DCP}.state_dict:_get_fqns", "Our names must be those of get_state_dict.")
NAMES.add("torch._dynamo.eval_frame:OptimizedModule", "Is a wrapper in names.", members="_orig_mod")

STATE_DICTS = Feature(
    TORCH,
    "get_state_dict and set_state_dict",
    "optimizer.routes.set_state_dict",
    [f"{_DCP}.state_dict:{x}et_{y}state_dict" for x in "gs" for y in ("", "optimizer_")],
    needs=NAMES,
)
init_optim_state = STATE_DICTS.add(
    f"{_DCP}.state_dict:_init_optim_state",
    "Takes a counted step on an empty optimizer, which changes the run.",
    "pytorch/pytorch#164929",
)
get_optim_state_dict = STATE_DICTS.add(
    f"{_DCP}.state_dict:_get_optim_state_dict", "Forgets the groups when it flattens."
)
load_optim_state_dict = STATE_DICTS.add(
    f"{_DCP}.state_dict:_load_optim_state_dict",
    "Drops the state of frozen parameters and of unknown keys, and mixes up empty groups.",
    "pytorch/pytorch#192202",
)
flatten = STATE_DICTS.add(f"{_DCP}.state_dict:_flatten_optim_state_dict", "Defines the flat keys.")
gather_or_offload = STATE_DICTS.add(
    f"{_DCP}.state_dict:_maybe_full_or_cpu_state_dict", "Applies the options of get_state_dict."
)
state_dict_method = STATE_DICTS.add(f"{_DCP}.state_dict:_state_dict_fn", "Skips torch's own patch.")
fsdp1_group = STATE_DICTS.add(
    f"{_DCP}.state_dict:_get_fsdp_process_group", "The group that FSDP1 converts on.", since="2.13"
)
collective_device = STATE_DICTS.add(
    "torch.distributed.distributed_c10d:_get_object_coll_device", "Where a broadcast can work."
)

DCP_LOAD = Feature(TORCH, "dcp.load", "optimizer.routes.dcp_load", [f"{_DCP}:load"], needs=NAMES)
_PLANNER = "Reads only the keys that its template has.", "pytorch/pytorch#148252"
set_up_planner = DCP_LOAD.add(f"{_DCP}:DefaultLoadPlanner.set_up_planner", *_PLANNER)
create_local_plan = DCP_LOAD.add(f"{_DCP}:DefaultLoadPlanner.create_local_plan", *_PLANNER)
create_global_plan = DCP_LOAD.add(f"{_DCP}:DefaultLoadPlanner.create_global_plan", *_PLANNER)
dcp_load = DCP_LOAD.add(f"{_DCP}.state_dict_loader:_load_state_dict", "Wraps our errors.")
set_element = DCP_LOAD.add(f"{_DCP}._traverse:set_element", "Defines how keys become a tree.")

FSDP1 = Feature(
    TORCH,
    "FSDP1",
    "optimizer.routes.fsdp1",
    [f"{_FSDP}:FullyShardedDataParallel.{x}optim_state_dict" for x in ("", "full_", "sharded_")]
    + [f"{_FSDP}:FullyShardedDataParallel.optim_state_dict_to_load"],
)
fsdp1_gather = FSDP1.add(
    f"{_FSDP}:FullyShardedDataParallel._optim_state_dict_impl",
    "Shares one step tensor among parameters, and refuses two optimizers in one unit.",
    members="model optim optim_state_dict full_state_dict",
)
fsdp1_scatter = FSDP1.add(
    f"{_FSDP}:FullyShardedDataParallel._optim_state_dict_to_load_impl",
    "Cuts up tensors of any shape, cannot cut codes and scales, and pairs groups by order.",
    members="optim group rank0_only full_state_dict",
)
_FLAT = "Nothing public tells the layout of a flat parameter."
fsdp1_units = FSDP1.add(f"{_FSDP}._optim_utils:_get_fqn_to_fsdp_param_info", _FLAT)
fsdp1_names = FSDP1.add(f"{_FSDP}._common_utils:_get_param_to_fqns", _FLAT)
fsdp1_chunk = FSDP1.add(f"{_FSDP}._shard_utils:_create_chunk_sharded_tensor", _FLAT)
FSDP1.add(f"{_FSDP}._common_utils:FSDP_FLATTENED", "Names the attribute _fsdp_flattened.")
FSDP1.add(f"{_FSDP}:FullyShardedDataParallel", _FLAT, members="_use_orig_params _device_handle")
FSDP1.add(f"{_FSDP}._init_utils:_init_process_group_state_for_hybrid_shard", "Sets _inter_node_pg.")
FSDP1.add(f"{_FSDP}._flat_param:FlatParamHandle", _FLAT, members="_fsdp_extension")
FSDP1.add(
    f"{_FSDP}._flat_param:FlatParameter",
    _FLAT,
    members="_fqns _params _shapes _numels _numels_with_padding _is_padding_mask _local_shard "
    "_shard_param_infos _shared_param_infos",
)

GROUPS = Feature(TORCH, "saving on several ranks")
GROUPS.add(
    "torch.distributed:ProcessGroup",
    "Nothing public tells a group's timeout, which is its backend's options._timeout.",
    members="_get_backend _device_types",
)

PACKED = Feature(TORCH, "packed checkpoints", needs=OPTIMIZERS)
PACKED.add(
    "torch.nn:Module",
    "A module's hooks cannot be listed, and its state_dict would make FSDP1 gather.",
    members="_state_dict_pre_hooks _state_dict_hooks _load_state_dict_pre_hooks "
    "_load_state_dict_post_hooks _save_to_state_dict _load_from_state_dict",
)
PACKED.add(
    "torch.distributed.distributed_c10d:_process_group_name",
    "Names a new group by a count that differs between ranks.",
    "pytorch/pytorch#189073",
)
OFFLOADED_WRAPPERS = Feature(TORCH, "tensor subclasses under FSDP2")
_STALE = "A gathered wrapper outlives a load, and nothing public reaches it."
OFFLOADED_WRAPPERS.add(f"{_FSDP}:FSDPModule", _STALE, members="_get_fsdp_state")
OFFLOADED_WRAPPERS.add(
    f"{_FSDP}._fully_shard._fsdp_state:FSDPState",
    f"{_STALE} Newer releases have _fsdp_param_groups too.",
    members="_fsdp_param_group",
)
OFFLOADED_WRAPPERS.add(
    f"{_FSDP}._fully_shard._fsdp_param:FSDPParam",
    _STALE,
    members="_unsharded_param offload_to_cpu sharded_param",
)
BACKGROUND = Feature(TORCH, "async_save", "packed.background")
shut_down_group = BACKGROUND.add(
    "torch.distributed:ProcessGroup.shutdown", "Would end a group that a background save is using."
)

FILES = Feature(TORCH, "converting checkpoints")
storage_types = FILES.add("torch.storage:_dtype_to_storage_type_map", "Defines torch.save's names.")
rebuild_tensor = FILES.add("torch._utils:_rebuild_tensor_v3", "Is what a torch.save file calls.")
DCP_FILES = Feature(TORCH, "converting to DCP")
traverse = DCP_FILES.add(f"{_DCP}._traverse:traverse_state_dict", "Defines DCP's keys.")
storage_info = DCP_FILES.add(f"{_DCP}.filesystem:_StorageInfo", "Is part of DCP's metadata.")

RANK_FILES = Feature(TORCH, "accelerate's use_dcp=False")
_PICKLED = "weights_only must allow the classes of which FSDP1's sharded state dicts are made."
sharded_tensor_classes = [
    RANK_FILES.add(f"torch.distributed.{path}", _PICKLED)
    for path in (
        "_shard.sharded_tensor:ShardedTensor",
        "_shard.sharded_tensor:ShardedTensor.ProcessGroupState",
        "_shard.sharded_tensor:Shard",
        "_shard.sharded_tensor:ShardedTensorMetadata",
        "_shard.sharded_tensor:TensorProperties",
        "_shard.sharded_tensor.metadata:MEM_FORMAT_ENCODING",
        "_shard.sharding_spec:ChunkShardingSpec",
        "_shard.sharding_spec:EnumerableShardingSpec",
        "_shard.sharding_spec:ShardMetadata",
        "remote_device:_remote_device",
    )
]

COMPILED_STEPS = Feature(TORCH, "torchao's optimizers")
dtensor_cache_key = COMPILED_STEPS.add(
    "torch.distributed.tensor:DTensor._stable_hash_for_caching",
    "Ignores the shard, so a rank may run the kernel of another rank's shape or bit width.",
    "pytorch/pytorch#188390 (related)",
    since="2.13",
)

TORCHAO = Feature(
    Library("torchao", "0.13", "0.18"),
    "low-bit optimizers",
    "adapters.torchao",
    needs=COMPILED_STEPS,
)
torchao_adam = TORCHAO.add("torchao.optim.adam:_AdamBase", "Is the base of all its optimizers.")
TORCHAO.add(
    "torchao.optim.adam:_AdamBase._new_buffer",
    "Its buffers lose their dtype inside a DTensor, and a load must allocate them as it does.",
    "pytorch/ao#3934 (related)",
    arguments="self p signed",
)
TORCHAO.add(
    "torchao.optim.subclass_8bit:OptimState8bit",
    "It and its 4-bit and fp8 siblings lack aten.maximum, which amsgrad needs.",
    members="implements codes scale qmap",
)
FLOAT8_TRAINING = Feature(TORCHAO.library, "float8 training")
FLOAT8_TRAINING.add(
    "torchao.float8.fsdp_utils:WeightWithDynamicFloat8CastTensor",
    "Keeps the scale of the weight that a load replaces.",
    members="_precomputed_scale",
)

BITSANDBYTES = Feature(Library("bitsandbytes", "0.48", "0.51"), "low-bit optimizers")
_BNB = "bitsandbytes.optim.optimizer"
bnb_optimizer = BITSANDBYTES.add(f"{_BNB}:Optimizer8bit", "Is the base of all its optimizers.")
BITSANDBYTES.add(
    f"{_BNB}:Optimizer2State",
    "A load must know the algorithm, the overrides and the paged buffers.",
    members="optimizer_name args check_overrides mng page_mng",
)
for _method in ("init_state", "update_step"):
    BITSANDBYTES.add(
        f"{_BNB}:Optimizer2State.{_method}",
        "Cannot take DTensors.",
        "bitsandbytes-foundation/bitsandbytes#1633",
        arguments="self group p gindex pindex",
    )
bnb_lars = Feature(BITSANDBYTES.library, "PytorchLARS").add(
    "bitsandbytes.optim.lars:PytorchLARS", "Has an adapter of its own."
)

TRANSFORMER_ENGINE = Feature(Library("transformer_engine", "2.22", "2.22"), "FusedAdam")
fused_adam = TRANSFORMER_ENGINE.add(
    "transformer_engine.pytorch.optimizers.fused_adam:FusedAdam",
    "Its public methods copy whole tensors, and its scaling fails on empty or zero shards. Its "
    "fp8 tensors have _data, _scale_inv and _quantizer.",
    members="_apply_scale _initialize_state _scales set_scaled_state",
)

FLASHOPTIM = Feature(Library("flashoptim", "0.1", "0.1"), "FlashOptim's optimizers")
flash_optimizer = FLASHOPTIM.add(
    "flashoptim:FlashOptimizer",
    "A load must allocate state as a step does, without the check that gathers the weights.",
    members="_ensure_state_initialized _check_numerics quantized_state_spec",
)
FLASHOPTIM.add("flashoptim:FlashOptimizer.step_param", "Uses error bits.", arguments="self p group")
FLASHOPTIM.add("flashoptim:FlashAdamW", "Keeps this out of its groups.", members="_decouple_lr")
flash_moment = FLASHOPTIM.add(
    "flashoptim.optimizers:_MaybeQuantizedTensor",
    "Holds each moment.",
    members="data quantized scales is_quantized _softsign _sqrt",
)

_ACCELERATE = Library("accelerate", "1.11", "1.16")
ACCELERATE = Feature(
    _ACCELERATE,
    "save_state and load_state",
    "integrations.accelerate",
    ["accelerate:Accelerator.save_state", "accelerate:Accelerator.load_state"],
)
ACCELERATE.add("accelerate:Accelerator", "Has no accessors.", members="_models _optimizers")
wrap_optimizer = ACCELERATE.add(
    "accelerate.optimizer:AcceleratedOptimizer.__init__", "Moves an fp32 state dict to the GPU."
)
_WHOLE = "Expects one model for each optimizer, and does not notice a save that was cut short."
save_state = ACCELERATE.add("accelerate:Accelerator.save_state", _WHOLE)
load_state = ACCELERATE.add("accelerate:Accelerator.load_state", _WHOLE)
_PART = "No hook runs early enough to check a load, to share errors, or to use packed files."
ACCELERATE.add("accelerate.accelerator:save_accelerator_state", _PART)
load_accelerator_state = ACCELERATE.add("accelerate.accelerator:load_accelerator_state", _PART)
save_fsdp_model = ACCELERATE.add("accelerate.utils.fsdp_utils:save_fsdp_model", _PART)
load_fsdp_model = ACCELERATE.add("accelerate.utils.fsdp_utils:load_fsdp_model", _PART)
save_fsdp_optimizer = ACCELERATE.add("accelerate.utils.fsdp_utils:save_fsdp_optimizer", _PART)
load_fsdp_optimizer = ACCELERATE.add("accelerate.utils.fsdp_utils:load_fsdp_optimizer", _PART)
ACCELERATE.add(
    "accelerate.utils.fsdp_utils:_prepare_sd_options",
    "With it, release 1.11 saves only rank 0's shards of peft's adapters under FSDP2.",
    "huggingface/accelerate#4206",
)

ENABLE = Feature(_ACCELERATE, "enable()", "integrations.switch", needs=ACCELERATE)
prepare_optimizer = ENABLE.add(
    "accelerate:Accelerator.prepare_optimizer", "No hook sees the optimizers that are prepared."
)

TRAINER = Feature(
    Library("transformers", "4.57", "5.27"),
    "Trainer",
    "integrations.transformers",
    ["transformers.trainer:Trainer.train"],
    needs=ACCELERATE,
)
_TRAINER = "transformers.trainer:Trainer"
_TORN = "Does not notice a save that was cut short.", "huggingface/transformers#35782"
TRAINER.add(_TRAINER, *_TORN, members="_get_output_dir _push_from_checkpoint save_model")
save_checkpoint = TRAINER.add(f"{_TRAINER}._save_checkpoint", *_TORN)
load_from_checkpoint = TRAINER.add(f"{_TRAINER}._load_from_checkpoint", *_TORN)
TRAINER.add(
    "transformers.modeling_utils:PreTrainedModel",
    "Only save_pretrained, which needs the weights, writes a model's code or its adapter's config.",
    members="_auto_class _hf_peft_config_loaded",
)
save_optimizer = TRAINER.add(f"{_TRAINER}._save_optimizer_and_scheduler", "Cannot pack the state.")
load_optimizer = TRAINER.add(
    f"{_TRAINER}._load_optimizer_and_scheduler", "Skips missing files, and reads onto the GPU."
)

STRATEGIES = Feature(Library("lightning", "2.5", "2.6"), "FSDP strategies")
_STOCK = "The stock strategies cannot be told to leave the optimizers to us."
STRATEGIES.add(
    "lightning.pytorch.strategies:FSDPStrategy", _STOCK, members="_optimizers _state_dict_type"
)
STRATEGIES.add(
    "lightning.pytorch.strategies:ModelParallelStrategy",
    _STOCK,
    members="_save_distributed_checkpoint",
)
# Lightning is published under two names, and a program may import either.
move_optimizer = [
    Feature(Library(name, "2.5", "2.6"), "paged optimizers", "integrations.lightning_paging").add(
        f"{package}.utilities.optimizer:_optimizer_to_device", "Copies paged buffers to the GPU."
    )
    for name, package in [("lightning", "lightning.fabric"), ("lightning_fabric",) * 2]
]

_ZERO = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_LOADER = "megatron.core.dist_checkpointing.strategies.torch"
MEGATRON = Feature(
    Library("megatron.core", "0.16", "0.16"),
    "distributed checkpoints",
    "integrations.megatron",
    [f"{_ZERO}.sharded_state_dict", f"{_ZERO}.load_state_dict"],
)
megatron_set_state = MEGATRON.add(
    f"{_ZERO}._set_main_param_and_optimizer_states",
    "Passes a padding flag on as state, and does not cast remainders back.",
    "NVIDIA/Megatron-LM#2576, NVIDIA/Megatron-LM#4222",
    since="0.16",
)
_SHIFT = "Shifts the state of the buckets that follow a padded one.", "NVIDIA/Megatron-LM#5077"
megatron_save = MEGATRON.add(
    f"{_ZERO}.sharded_param_state_fully_reshardable", *_SHIFT, since="0.16", until="0.20.1"
)
megatron_load = MEGATRON.add(
    f"{_ZERO}.load_parameter_state_from_fully_reshardable", *_SHIFT, since="0.16"
)
megatron_plan = MEGATRON.add(
    f"{_LOADER}:MCoreLoadPlanner.create_local_plan", "Would cast masters to remainders, or back."
)
megatron_read = MEGATRON.add(f"{_LOADER}:TorchDistLoadShardedStrategy.load", "Wraps our errors.")
