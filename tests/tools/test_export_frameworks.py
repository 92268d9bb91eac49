"""A framework's checkpoint, exported, gives the trained model back through from_pretrained."""

import copy
import json
import os

import datasets
import lightning as L
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import fsdp_lowbit_state
from fsdp_lowbit_state import tools
from support import frameworks
from support.frameworks import Job
from support.isolation import reset_libraries
from support.ranks import run_ranks
from support.training import VOCABULARY
from support.versions import is_before

TOKENS = torch.arange(3, 15).view(2, 6)
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 2}


class CustomLlama(transformers.LlamaForCausalLM):
    pass


CustomLlama.register_for_auto_class("AutoModelForCausalLM")


def with_unsavable_config():
    model = MODELS["untied"]()
    model.config.callback = print
    return model


MODELS = {
    "custom": lambda: CustomLlama(transformers.LlamaConfig(**SMALL)),
    "unsavable": with_unsavable_config,
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, tie_word_embeddings=True, attention_bias=True)
    ),
    "untied": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)),
    # transformers 5 fuses its experts, and gives them other names in memory than in its files.
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(
            **SMALL, num_key_value_heads=2, num_local_experts=2, experts_implementation="eager"
        )
    ),
}
LORA = {"r": 4, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": lambda model: peft.get_peft_model(model, peft.LoraConfig(**LORA)),
    "modules_to_save": lambda model: peft.get_peft_model(
        model, peft.LoraConfig(**LORA, modules_to_save=["lm_head"])
    ),
    "named": lambda model: peft.get_peft_model(model, peft.LoraConfig(**LORA), "mine"),
    "added": lambda model: model.add_adapter(peft.LoraConfig(**LORA)) or model,
}


def build(kind, adapter=None):
    torch.manual_seed(0)
    model = MODELS[kind]()
    if model.can_generate():
        model.generation_config.max_new_tokens = 7
    return ADAPTERS[adapter](model) if adapter else model


def logits(model):
    return model.eval()(input_ids=TOKENS, labels=TOKENS).logits


def train(layout, files, kind, adapter, folder):
    """Train two steps and save. Return the weights, as torch itself gathers them."""
    os.environ.update(MASTER_ADDR="127.0.0.1", ACCELERATE_USE_FSDP="false")
    reset_libraries()
    settings = {"max_steps": 2, "save_steps": 2, "learning_rate": 1e-2, "optim": "adamw_torch"}
    settings |= {"save_only_model": files == "only-model", "disable_tqdm": True}
    if layout.startswith("fsdp"):
        is_sharded = files in ("sharded", "packed")
        config = {"version": int(layout[4]), "sync_module_states": False}
        config["state_dict_type"] = "SHARDED_STATE_DICT" if is_sharded else "FULL_STATE_DICT"
        config["use_orig_params"] = layout != "fsdp1-flat"
        settings |= {"fsdp": True, "fsdp_config": config}
        if is_before("transformers", "5"):  # which leaves these to `accelerate launch`
            settings["fsdp"] = "full_shard auto_wrap"
            os.environ["FSDP_VERSION"] = str(config["version"])
            os.environ["FSDP_STATE_DICT_TYPE"] = config["state_dict_type"]
    rows = torch.randint(3, VOCABULARY, (32, 6), generator=torch.Generator().manual_seed(0))
    fsdp_lowbit_state.enable(packed=files == "packed")
    try:
        trainer = transformers.Trainer(
            build(kind, adapter),
            transformers.TrainingArguments(folder, report_to="none", **settings),
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows, "labels": rows}),
            processing_class=frameworks._tokenizer(),
        )
        trainer.train()
    finally:
        fsdp_lowbit_state.disable()
    options = StateDictOptions(full_state_dict=True)
    weights = get_model_state_dict(trainer.model_wrapped, options=options)
    dist.barrier()
    return {name: weight.cpu() for name, weight in weights.items()}


def train_and_export(layout, files, kind, adapter, folder):
    """Return the trained model, and the folder of the export."""
    case = (layout, files, kind, adapter, folder / "run")
    weights = run_ranks(1 if layout == "single" else 2, train, *case, backend="simccl")[0]
    model = build(kind, adapter)
    untrained = logits(model)
    model.load_state_dict(weights)
    assert not torch.equal(logits(model), untrained)
    tools.convert(folder / "run", out := folder / "out", to="safetensors")
    assert transformers.PreTrainedTokenizerFast.from_pretrained(out)("w5").input_ids == [5]
    return model, out


def cases(*layouts):
    kinds = ("full", "sharded", "packed", "only-model")
    return [(x, files) for x in layouts for files in kinds if "fsdp" in x or files != "sharded"]


def check_model(model, out):
    loaded, report = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.config.architectures == [type(model).__name__]
    if model.can_generate():
        assert loaded.generation_config.max_new_tokens == 7
    stored = sum(weight.numel() for weight in load_file(out / "model.safetensors").values())
    assert stored == model.num_parameters(), "a tied weight was written twice"


@pytest.mark.sample("layout", "files")
@pytest.mark.parametrize(
    ("layout", "files"), cases("single", "ddp", "fsdp1", "fsdp1-flat", "fsdp2")
)
def test_a_trainer_checkpoint(layout, files, tmp_path):
    model, out = train_and_export(layout, files, "llama", None, tmp_path)
    check_model(model, out)
    assert "model.embed_tokens.weight" in load_file(out / "model.safetensors")


def test_a_model_whose_names_transformers_converts(tmp_path):
    check_model(*train_and_export("fsdp2", "packed", "mixtral", None, tmp_path))


def test_a_config_that_cannot_be_saved_does_not_stop_the_run(tmp_path):
    run_ranks(2, train, "fsdp2", "sharded", "unsavable", None, tmp_path / "run", backend="simccl")
    result = tools.convert(tmp_path / "run", tmp_path / "out", to="safetensors")
    assert any("no config.json" in note for note in result.notes)


@pytest.mark.slow
def test_a_model_s_own_code_is_exported(tmp_path):
    model, out = train_and_export("fsdp2", "sharded", "custom", None, tmp_path)
    auto_map = json.loads((out / "config.json").read_text())["auto_map"]
    assert auto_map == {"AutoModelForCausalLM": "test_export_frameworks.CustomLlama"}
    assert (out / "test_export_frameworks.py").is_file()
    check_model(model, out)


def check_adapter(layout, files, adapter, folder):
    model, out = train_and_export(layout, files, "untied", adapter, folder)
    loaded = peft.PeftModel.from_pretrained(build("untied"), out)
    assert torch.equal(logits(loaded), logits(model))
    assert load_file(out / "adapter_model.safetensors").keys() == (
        peft.get_peft_model_state_dict(loaded).keys()
    )
    assert not (out / "config.json").exists()


@pytest.mark.sample("layout", "files")
@pytest.mark.parametrize(("layout", "files"), cases("ddp", "fsdp1", "fsdp2"))
def test_a_lora_run(layout, files, tmp_path):
    # peft would hang: on rank 0 alone, it asks the FSDP1 unit in modules_to_save for its state.
    is_gathered = layout == "fsdp1" and files in ("full", "only-model")
    check_adapter(layout, files, "lora" if is_gathered else "modules_to_save", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["named", "added"])
@pytest.mark.parametrize(("layout", "files"), [("ddp", "full"), *cases("fsdp2")[:3]])
def test_adapters_that_are_attached_in_other_ways(layout, files, adapter, tmp_path):
    check_adapter(layout, files, adapter, tmp_path)


@pytest.mark.sample("framework", "layout", "files")
@pytest.mark.parametrize("files", ["full", "sharded", "packed"])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
@pytest.mark.parametrize("framework", ["accelerate", "Lightning", "Fabric"])
def test_the_other_frameworks(framework, layout, files, tmp_path):
    options = () if framework == "accelerate" or layout == "fsdp1" else ("only-model",)
    job = Job(framework, layout, files, "torch.AdamW", options)
    expected = run_ranks(2, save_last, job, tmp_path / "run")[0]
    tools.convert(tmp_path / "run", tmp_path / "out", to="safetensors")
    found = load_file(tmp_path / "out/model.safetensors")
    prefix = "model." if framework == "Lightning" else ""
    # Without an optimizer or a config, nothing shows that two copies in DCP are one weight.
    if not options or files == "packed":
        assert f"{prefix}head.weight" not in found
    found.setdefault(f"{prefix}head.weight", found[f"{prefix}embed.weight"])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def save_last(job, folder):
    """Return the weights of the run's last checkpoint."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frameworks, "STEPS", frameworks.STOP)
        model = frameworks.train(job, folder, save=True).model
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: weight.cpu() for name, weight in weights.items()}


def test_a_config_describes_the_model_inside_a_lightning_module(tmp_path):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = build("llama")

    trainer = L.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(module := Module())
    trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    copy.deepcopy(module.network).save_pretrained(tmp_path / "base")
    tools.convert(
        tmp_path / "last.ckpt", tmp_path / "out", to="safetensors", config=tmp_path / "base"
    )
    check_model(module.network, tmp_path / "out")
