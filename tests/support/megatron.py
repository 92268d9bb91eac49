"""Runs Megatron-Core's own GPTModel, DistributedOptimizer and checkpoints on CPU ranks."""

import functools
import gc
import queue
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from support import transformer_engine

VOCABULARY = 16


class _CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        if kwargs.get("device") == "cuda":
            kwargs = {**kwargs, "device": "cpu"}
        return function(*args, **kwargs)


@functools.cache
def load():
    """Make ``megatron.core`` importable, with Transformer Engine's FusedAdam but not its layers.

    This changes torch and ``sys.modules`` for good, so it is called only in ranks.
    """
    sys.path.append(str(Path(sys.prefix) / "no-deps"))
    sys.modules["transformer_engine"] = None
    # Megatron-Core 0.16 names this as it is imported, and torch 2.16 has removed it.
    vars(torch.jit).setdefault("script", lambda function: function)
    import megatron.core.models.gpt.gpt_layer_specs
    import megatron.core.optimizer
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    del sys.modules["transformer_engine"]
    adam = transformer_engine.load()
    # What their imports of FusedAdam would have set.
    optimizer = megatron.core.optimizer
    vars(optimizer).update(Adam=adam, USING_PYTORCH_OPTIMIZER=False)
    vars(optimizer.distrib_optimizer).update(
        Adam=adam, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True
    )
    megatron.core.utils._te_version = None
    # For background saves, it would start a server process that outlives a killed rank.
    filesystem_async._results_queue = queue.Queue()

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    _CpuForCuda().__enter__()
    gc.freeze()  # its checkpoints run the collector, which would walk every imported module


class Job:
    """A two-layer bf16 GPT with its optimizer, put together and saved as Megatron-LM does it."""

    def __init__(self, seed=0, tensor_parallel=1, swiglu=False, bucket_size=None, **options):
        load()
        from megatron.core import parallel_state
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer import TransformerConfig

        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel(tensor_parallel)
        torch.manual_seed(seed)
        config = TransformerConfig(
            num_layers=2,
            hidden_size=8,
            ffn_hidden_size=12,
            num_attention_heads=2,
            tensor_model_parallel_size=tensor_parallel,
            gated_linear_unit=swiglu,
            activation_func=torch.nn.functional.silu if swiglu else torch.nn.functional.gelu,
            normalization="RMSNorm",
            add_bias_linear=False,
            use_cpu_initialization=True,
            bf16=True,
            params_dtype=torch.bfloat16,
        )
        layer = get_gpt_layer_local_spec(normalization="RMSNorm")
        self.model = GPTModel(config, layer, VOCABULARY, max_sequence_length=5).bfloat16()
        buffers = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=bucket_size is not None,
            bucket_size=bucket_size,
        )
        self._parallel = DistributedDataParallel(config, buffers, self.model)
        settings = OptimizerConfig(
            lr=1e-2,
            min_lr=0.0,
            clip_grad=0.0,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=True,
            **options,
        )
        self.optimizer = get_megatron_optimizer(settings, [self._parallel])
        (self.distributed,) = self.optimizer.chained_optimizers

    def train(self, steps):
        """Step on made-up gradients, which are alike where ranks hold the same elements."""
        for step in steps:
            for index, param in enumerate(self.model.parameters()):
                torch.manual_seed(100 * step + index)
                if getattr(param, "tensor_model_parallel", False):
                    grads = torch.randn(self.model.tp_group.size(), *param.shape)
                    param.main_grad.copy_(grads[self.model.tp_group.rank()])
                else:
                    param.main_grad.normal_()
            succeeded, *_ = self.optimizer.step()
            assert succeeded

    def save(self, folder, layout, **common):
        from megatron.core import dist_checkpointing

        Path(folder).mkdir(parents=True, exist_ok=True)
        dist.barrier()
        state = {**common, **self._sharded_state(layout, is_loading=False)}
        dist_checkpointing.save(state, str(folder), content_metadata=_metadata(layout))

    def resume(self, folder, layout):
        from megatron.core import dist_checkpointing

        state = dist_checkpointing.load(self._sharded_state(layout, is_loading=True), str(folder))
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def _sharded_state(self, layout, is_loading):
        group = self.distributed.data_parallel_group
        metadata = {**_metadata(layout), "dp_cp_group": group}
        state = {"model": self.model.sharded_state_dict(metadata=metadata)}
        state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)
        return state


def _metadata(layout):
    return {
        "distrib_optim_sharding_type": layout,
        "singleton_local_shards": False,
        "chained_optim_avoid_prefix": True,
    }
