"""The same six steps of training through each framework, with its own save and resume calls."""

import functools
import inspect
import logging
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import accelerate
import datasets
import lightning as L
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import strategies as trainer_strategies
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fsdp_lowbit_state
from fsdp_lowbit_state import make_fsdp_checkpointable, tools
from fsdp_lowbit_state.integrations import fabric as our_fabric
from fsdp_lowbit_state.integrations import lightning as our_lightning
from support.isolation import reset_libraries
from support.optimizers import OPTIMIZERS, ORDINARY, holds_codes, is_low_bit
from support.own_optimizers import OnShards
from support.quantized import in_4_bits
from support.training import VOCABULARY, Block, Model, local_weights
from support.versions import is_before
from support.wrappers import Lookahead

STEPS, STOP = 6, 3
WITH_FURTHER_STATE = {
    "Lookahead": lambda params, lr: Lookahead(torch.optim.AdamW(params, lr)),
    "OnShards": OnShards,
}

needs_use_dcp = pytest.mark.skipif(
    "use_dcp" not in inspect.signature(accelerate.utils.save_fsdp_model).parameters,
    reason="this accelerate has no use_dcp=False",
)


@dataclass(frozen=True)
class Job:
    framework: str
    layout: str  # single, ddp, fsdp1, fsdp1-flat or fsdp2
    files: str  # full, sharded or packed
    optimizer: str
    options: tuple[str, ...] = ()
    ours: bool = True
    device: str = "sim"  # on the CPU, the frameworks refuse FSDP or silently run DDP instead


@dataclass
class Result:
    model: nn.Module = None
    optimizers: list = field(default_factory=list)
    moments: dict = None  # whole, as the first step after the stop finds them


def train(job, folder, *, save=False, resume=False, watch=False):
    """Train to the end. ``save`` writes a checkpoint at the stop, and ``resume`` starts from it."""
    assert hasattr(torch, job.device), 'pass the job to run_ranks, or else backend="simccl"'
    os.environ.update(MASTER_ADDR="127.0.0.1", ACCELERATE_USE_FSDP="false")
    if job.layout == "single":
        for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
    reset_libraries()
    logging.getLogger("lightning").setLevel(logging.ERROR)
    torch.manual_seed(1 if resume else 0)
    folder.mkdir(exist_ok=True)

    result, steps = Result(), iter(range(STOP if resume else 0, 99))

    def look(optimizer, args, kwargs):
        if watch and next(steps) == STOP:
            options = StateDictOptions(full_state_dict=True)
            result.moments = get_optimizer_state_dict(result.model, optimizer, options=options)[
                "state"
            ]

    with register_optimizer_step_pre_hook(look):
        DRIVERS[job.framework](job, folder, save, resume, result)
    assert result.moments or not watch, "the optimizer had no state at the stop"
    for module in result.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # an evaluation leaves some of them gathered
    dist.barrier()
    return result


def check_resume(job, folder, saved_by=None):
    """As in `support.resume`. ``saved_by`` is the job that writes the checkpoint, if another."""
    expected = _unbroken(replace(job, files="full"))  # it writes no files, so all kinds share it
    saving = train(saved_by or job, folder, save=True)
    assert torch.equal(local_weights(saving.model), expected), "saving changed the run"
    if dist.get_rank() == 0 and "no-dcp" not in job.options:
        assert tools.verify(folder).problems == []
        assert {one.step for one in tools.inspect(folder).optimizers} <= {STOP, STEPS, None}
    resumed = train(job, folder, resume=True)
    assert torch.equal(local_weights(resumed.model), expected), "the resume is not exact"


@functools.cache
def _unbroken(job):
    """The weights of a run that never saves, which is really sharded and really quantized."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(job, Path(folder))
    expected = local_weights(unbroken.model)
    assert expected.isfinite().all()
    if "offload" in job.options:
        assert all(param.is_cpu for param in unbroken.model.parameters())
    sizes, has_codes = [None] * dist.get_world_size(), [None] * dist.get_world_size()
    dist.all_gather_object(has_codes, any(map(holds_codes, unbroken.optimizers)))
    assert any(has_codes) == is_low_bit(job.optimizer)
    dist.all_gather_object(sizes, expected.sum().item())
    assert (len(set(sizes)) == 1) == (job.layout == "ddp" or len(sizes) == 1), "not sharded"
    return expected


def world_size_for(job):
    """Two, but the frameworks want a GPU for each rank."""
    return min(torch.cuda.device_count(), 2) if job.device == "cuda" else 2


def without_us(job):
    return replace(job, ours=False)


def _state_dict_type(job):
    return "FULL_STATE_DICT" if job.files == "full" else "SHARDED_STATE_DICT"


def _packed(job):
    return {"packed": True} if job.files == "packed" else {}


def _batch(step, device):
    generator = torch.Generator().manual_seed(1000 * step + dist.get_rank())
    return torch.randint(VOCABULARY, (4, 9), generator=generator).to(device)


def _loss(model, tokens):
    logits = model(tokens[:, :-1], use_all=True)
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def _optimizer(job, params):
    optimizer = (OPTIMIZERS | ORDINARY | WITH_FURTHER_STATE)[job.optimizer](params, lr=1e-2)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1 / (i + 1))


def _groups(model):
    """Not in the model's order, so that numbering the parameters wrongly would show."""
    params = [param for param in model.parameters() if param.requires_grad]
    return [{"params": params[1::2]}, {"params": params[::2], "weight_decay": 0.1}]


def _accelerate(job, folder, save, resume, result):
    plugin = None
    if job.layout != "ddp":
        only_fsdp1 = {"use_orig_params": job.layout == "fsdp1", "sync_module_states": False}
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2 if job.layout == "fsdp2" else 1,
            state_dict_type=_state_dict_type(job),
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Block"],
            cpu_offload="offload" in job.options,
            **({} if job.layout == "fsdp2" else only_fsdp1),
        )
    accumulation = 2 if "accumulate" in job.options else 1
    accelerator = accelerate.Accelerator(
        cpu=job.device == "cpu",
        fsdp_plugin=plugin,
        mixed_precision="bf16" if "bf16" in job.options else "no",
        gradient_accumulation_steps=accumulation,
        step_scheduler_with_optimizer=False,
    )
    model = Model()
    if job.layout.startswith("fsdp1"):
        model = accelerator.prepare(model)
    parts = _groups(model)
    parts = [[part] for part in parts] if "two-optimizers" in job.options else [parts]
    optimizers, schedulers = zip(*(_optimizer(job, part) for part in parts), strict=True)
    result.optimizers = optimizers
    if job.ours and "wrap-late" not in job.options:
        optimizers = [make_fsdp_checkpointable(optimizer) for optimizer in optimizers]
    model, *prepared = accelerator.prepare(model, *optimizers, *schedulers)
    optimizers, schedulers = prepared[: len(parts)], prepared[len(parts) :]
    if job.ours:
        optimizers = [make_fsdp_checkpointable(one, **_packed(job)) for one in optimizers]
    result.model = model
    assert not any(optimizer.state for optimizer in optimizers)

    by_rank = (plugin, accelerator, optimizers[0], model, folder)
    if resume and "no-dcp" in job.options:
        accelerate.utils.load_fsdp_model(plugin, accelerator, model, folder, use_dcp=False)
        accelerate.utils.load_fsdp_optimizer(*by_rank, use_dcp=False)
        schedulers[0].load_state_dict(torch.load(folder / "scheduler.bin"))
    elif resume:
        accelerator.load_state(folder)

    for step in range(STOP if resume else 0, STEPS):
        for micro in range(accumulation):
            with accelerator.accumulate(model):
                accelerator.backward(_loss(model, _batch(step + 50 * micro, job.device)))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
        if save and step + 1 == STOP and "no-dcp" in job.options:
            accelerate.utils.save_fsdp_model(plugin, accelerator, model, folder, use_dcp=False)
            accelerate.utils.save_fsdp_optimizer(*by_rank, use_dcp=False)
            accelerator.save(schedulers[0].state_dict(), folder / "scheduler.bin")
        elif save and step + 1 == STOP:
            accelerator.save_state(folder)


TRAINER_NAMES = {
    "torch.AdamW": "adamw_torch",
    "torch.RMSprop": "rmsprop",
    "schedulefree.AdamW": "schedule_free_adamw",
    "ao.AdamW8bit": "adamw_torch_8bit",
    "ao.AdamW4bit": "adamw_torch_4bit",
    "bnb.AdamW8bit": "adamw_bnb_8bit",
    "bnb.PagedAdamW32bit": "paged_adamw_32bit",
}


class OwnTrainer(transformers.Trainer):
    """The route without ``enable()``."""

    def create_optimizer(self, *args, **kwargs):
        return make_fsdp_checkpointable(super().create_optimizer(*args, **kwargs))


def llama(seed):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def _tokenizer():
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def _trainer(job, folder, save, resume, result):
    seed = 1 if resume else 0
    model = llama(0 if "lora" in job.options else seed)  # the frozen base is not in a checkpoint
    if "4-bit" in job.options:
        model = in_4_bits(model)
    if "lora" in job.options:
        torch.manual_seed(seed)
        lora = peft.LoraConfig(r=64, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    settings = {
        "output_dir": folder,
        "optim": TRAINER_NAMES.get(job.optimizer, job.optimizer),
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "save_strategy": "steps" if save else "no",
        "save_steps": STOP,
        "save_only_model": "only-model" in job.options,
        "use_cpu": job.device == "cpu",
        "bf16": False,
        "eval_strategy": "steps" if "evaluate" in job.options else "no",
        "eval_steps": STOP,
        "disable_tqdm": True,
        "report_to": "none",
    }
    if job.optimizer.startswith(("galore", "apollo")):
        settings |= {"optim_target_modules": ["mlp"], "optim_args": "rank=4,update_proj_gap=4"}
    if job.layout not in ("single", "ddp"):
        config = {
            "version": int(job.layout[4]),
            "state_dict_type": _state_dict_type(job),
        }
        config |= {"use_orig_params": job.layout != "fsdp1-flat", "sync_module_states": False}
        config |= {"cpu_offload": "offload" in job.options}
        settings |= {"fsdp": True, "fsdp_config": config}
        if is_before("transformers", "5"):  # which leaves these to `accelerate launch`
            settings["fsdp"] = "full_shard auto_wrap" + " offload" * config["cpu_offload"]
            os.environ["FSDP_VERSION"] = str(config["version"])
            os.environ["FSDP_STATE_DICT_TYPE"] = config["state_dict_type"]

    rows = torch.randint(3, VOCABULARY, (48, 12), generator=torch.Generator().manual_seed(0))
    texts = [[" ".join(f" w{i}" for i in part) for part in row.view(3, 4)] for row in rows]
    if "dpo" in job.options:
        data = [dict(zip(("prompt", "chosen", "rejected"), text, strict=True)) for text in texts]
        kind, args, more = trl.DPOTrainer, trl.DPOConfig(**settings), {"ref_model": llama(0)}
    elif "sft" in job.options:
        data = [{"text": "".join(text)} for text in texts]
        kind, args, more = trl.SFTTrainer, trl.SFTConfig(**settings), {}
    else:
        data = [{"input_ids": row, "labels": row} for row in rows.tolist()]
        kind = OwnTrainer if "subclass" in job.options else transformers.Trainer
        args, more = transformers.TrainingArguments(**settings), {}

    class Observer(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            result.model, result.optimizers = trainer.model_wrapped, [trainer.optimizer.optimizer]

    if job.ours and "subclass" not in job.options:
        fsdp_lowbit_state.enable(**_packed(job))
    try:
        dataset = datasets.Dataset.from_list(data)
        trainer = kind(
            model,
            args=args,
            train_dataset=dataset,
            eval_dataset=dataset,
            processing_class=_tokenizer(),
            **more,
        )
        trainer.add_callback(Observer())
        trainer.train(str(folder / f"checkpoint-{STOP}") if resume else None)
    finally:
        fsdp_lowbit_state.disable()


def _strategy(job, ours, stock):
    if job.layout == "ddp":
        return "ddp"
    if job.layout == "fsdp2":
        kind = ours.LowBitModelParallelStrategy if job.ours else stock.ModelParallelStrategy
        options = {"parallelize_fn": lambda model, mesh: _fully_shard(job, model, mesh)}
        return kind(
            data_parallel_size=dist.get_world_size(),
            tensor_parallel_size=1,
            save_distributed_checkpoint=job.files != "full",
            **_packed(job),
            **(options if stock is fabric_strategies else {}),
        )
    kind = ours.LowBitFSDPStrategy if job.ours else stock.FSDPStrategy
    precision = MixedPrecision(torch.bfloat16, torch.float32) if "bf16" in job.options else None
    return kind(
        auto_wrap_policy={Block},
        state_dict_type="full" if job.files == "full" else "sharded",
        use_orig_params=job.layout == "fsdp1",
        mixed_precision=precision,
        cpu_offload="offload" in job.options,
        **_packed(job),
    )


def _fully_shard(job, model, mesh):
    dtypes = (torch.bfloat16, torch.float32) if "bf16" in job.options else ()
    for module in (model.odd, model.even, model):
        fully_shard(module, mesh=mesh["data_parallel"], mp_policy=MixedPrecisionPolicy(*dtypes))
    return model


def _model_for(job):
    return Model().to(torch.bfloat16 if "bf16" in job.options else torch.float32)


def _placement(job):
    accelerator = "cpu" if job.device == "cpu" else "gpu"
    devices = {"accelerator": accelerator, "devices": dist.get_world_size()}
    return devices | {"precision": "bf16-true" if "bf16" in job.options else "32-true"}


class Module(L.LightningModule):
    def __init__(self, job, result):
        super().__init__()
        self.job, self.result, self.model = job, result, _model_for(job)

    def configure_model(self):
        if self.job.layout == "fsdp2":
            _fully_shard(self.job, self.model, self.device_mesh)

    def configure_optimizers(self):
        optimizer, scheduler = _optimizer(self.job, _groups(self.trainer.model))
        if self.job.layout == "ddp" and self.job.ours:
            make_fsdp_checkpointable(optimizer)
        self.result.model, self.result.optimizers = self.trainer.model, [optimizer]
        return [optimizer], [scheduler]

    def training_step(self, batch):
        return _loss(self.model, _batch(self.global_step, self.device))


def _lightning(job, folder, save, resume, result):
    checkpoints = L.pytorch.callbacks.ModelCheckpoint(
        folder,
        "{step}",
        every_n_epochs=STOP,
        save_top_k=-1,
        save_weights_only="only-model" in job.options,
    )
    trainer = L.Trainer(
        strategy=_strategy(job, our_lightning, trainer_strategies),
        max_epochs=STEPS,
        callbacks=[checkpoints] if save else [],
        enable_checkpointing=save,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
        **_placement(job),
    )
    trainer.fit(
        Module(job, result), [0], ckpt_path=folder / f"step={STOP}.ckpt" if resume else None
    )


def _fabric(job, folder, save, resume, result):
    fabric = L.Fabric(strategy=_strategy(job, our_fabric, fabric_strategies), **_placement(job))
    fabric.launch()
    if job.layout == "fsdp1":
        module = _model_for(job)
        optimizer, scheduler = _optimizer(job, _groups(module))
        model, wrapper = fabric.setup(module, optimizer)
    else:
        model = fabric.setup_module(_model_for(job))
        optimizer, scheduler = _optimizer(job, _groups(model))
        wrapper = fabric.setup_optimizers(optimizer)
    if job.layout == "ddp" and job.ours:
        make_fsdp_checkpointable(wrapper)
    result.model, result.optimizers = model._forward_module, [optimizer]

    state = {"model": model, "optimizer": wrapper, "scheduler": scheduler, "step": 0}
    if resume:
        assert not fabric.load(folder / "checkpoint", state)
        assert state["step"] == STOP
    while state["step"] < STEPS:
        fabric.backward(_loss(model, _batch(state["step"], job.device)))
        wrapper.step()
        wrapper.zero_grad()
        scheduler.step()
        state["step"] += 1
        if save and state["step"] == STOP:
            skipped = ["optimizer"] if "only-model" in job.options else []
            fabric.save(folder / "checkpoint", {k: v for k, v in state.items() if k not in skipped})


DRIVERS = {
    "accelerate": _accelerate,
    "Trainer": _trainer,
    "Lightning": _lightning,
    "Fabric": _fabric,
}
