"""`convert --to safetensors`: what is written, what is refused, and in how much memory."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import fsdp_lowbit_state
from fsdp_lowbit_state import CheckpointError, tools
from fsdp_lowbit_state.cli import main
from fsdp_lowbit_state.formats.parsing import torch_archive

FORMATS = ["torch", "dcp", "packed"]
TOKENS = torch.arange(12).view(2, 6)


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, **settings
    )
    return transformers.LlamaForCausalLM(config)


def save(format, path, model, optimizer=None):
    if format == "packed":
        fsdp_lowbit_state.save(path, model, optimizer)
        return path
    state = {"model": model.state_dict(), "step": torch.tensor(1)}
    if optimizer:
        state["model"], state["optimizer"] = get_state_dict(model, optimizer)
    dcp.save(state, checkpoint_id=path) if format == "dcp" else torch.save(state, path)
    return path


def stepped(model):
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.05)
    for _ in range(2):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return optimizer


def export(source, **options):
    """Return the weights that were written to ``out``, beside the source."""
    tools.convert(source, out := source.with_name("out"), to="safetensors", **options)
    return {k: x for path in out.glob("*.safetensors") for k, x in load_file(path).items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("format", FORMATS)
def test_the_command_writes_shards_that_load_in_the_new_dtype(format, tmp_path, capsys):
    model = llama(tie_word_embeddings=True)
    source = save(format, tmp_path / "source", model)
    model.config.save_pretrained(tmp_path if format == "torch" else source)
    options = ["--to", "safetensors", "--dtype", "bfloat16", "--max-shard-size", "4KiB"]
    out = tmp_path / "out"
    assert main(["convert", str(source), str(out), *options]) == 0
    assert "'lm_head.weight' as 'model.embed_tokens.weight'" in capsys.readouterr().out

    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in out.glob("model-0000?-of-00003.safetensors")}
    assert index["weight_map"] == {key: name for name in shards for key in shards[name]}
    assert index["metadata"]["total_size"] == 2 * model.num_parameters()
    assert all(sum(x.nbytes for x in shard.values()) <= 4096 for shard in shards.values())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="auto")
    assert_same(dict(loaded.state_dict()), model.bfloat16().state_dict())


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_weights_that_are_merely_equal_are_all_written(format, has_config, tmp_path):
    model = llama(attention_bias=True)  # its norms are all ones, and its biases zeros
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    model.model.layers[1].load_state_dict(model.model.layers[0].state_dict())
    model.config.save_pretrained(tmp_path / "base")
    config = {"config": tmp_path / "base"} if has_config else {}
    assert_same(export(save(format, tmp_path / "source", model), **config), model.state_dict())


@pytest.mark.parametrize("format", FORMATS)
def test_a_tie_is_found_without_a_config(format, tmp_path):
    model = llama(tie_word_embeddings=True)
    source = save(format, tmp_path / "source", model, stepped(model))
    assert_same(export(source), model.named_parameters())
    notes = tools.convert(source, tmp_path / "again", to="safetensors").notes
    assert any("no config.json" in note for note in notes)


@pytest.mark.parametrize("format", FORMATS)
def test_only_the_ties_that_from_pretrained_restores_are_left_out(format, tmp_path):
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(torch.randn(40, 16))  # against the config
    model.model.layers[1].mlp = model.model.layers[0].mlp  # unknown to transformers
    model.config.save_pretrained(tmp_path / "base")
    found = export(save(format, tmp_path / "source", model), config=tmp_path / "base")
    assert_same(found, model.state_dict())


@pytest.mark.parametrize(
    "kind", ["BertForMaskedLM", "T5ForConditionalGeneration", "GPT2LMHeadModel"]
)
def test_the_names_are_those_that_save_pretrained_keeps(kind, tmp_path):
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model_class = getattr(transformers, kind)
    (model := model_class(model_class.config_class(**sizes))).save_pretrained(tmp_path / "base")
    found = export(save("dcp", tmp_path / "source", model), config=tmp_path / "base")
    assert_same(
        dict(model_class.from_pretrained(tmp_path / "out").state_dict()), model.state_dict()
    )
    assert found.keys() == dict(model.named_parameters()).keys()


def test_the_weights_are_written_and_not_the_optimizer_s_masters(tmp_path):
    master = torch.randn(4)
    entry = {"step": 1, "exp_avg": -master, "exp_avg_sq": master**2, "master_param": master}
    optimizer = {"state": {"w": entry}, "param_groups": [{"params": ["w"]}]}
    torch.save({"model": {"w": master.bfloat16()}, "optimizer": optimizer}, tmp_path / "source")
    assert_same(export(tmp_path / "source", dtype="float32"), {"w": master.bfloat16().float()})


def test_the_embedding_s_name_is_kept_even_if_it_comes_second(tmp_path):
    weight = torch.randn(4, 4)
    torch.save({"lm_head.weight": weight, "model.wte.weight": weight}, tmp_path / "model.pt")
    assert list(export(tmp_path / "model.pt")) == ["model.wte.weight"]


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_wrappers_are_taken_out_of_the_names_of_a_bare_state_dict(format, tmp_path):
    weights = {"fc._checkpoint_wrapped_module.weight": torch.randn(3, 5).T, "n": torch.tensor(3)}
    saved = {f"module._orig_mod.{name}": x for name, x in weights.items()}
    saved |= {"module._orig_mod.empty": torch.ones(0, 2), "module._orig_mod._extra_state": "text"}
    path = tmp_path / "source"
    dcp.save(saved, checkpoint_id=path) if format == "dcp" else torch.save(saved, path)
    expected = dict(zip(["fc.weight", "n"], weights.values(), strict=True))
    assert_same(export(path), expected | {"empty": torch.ones(0, 2)})
    result = tools.convert(path, tmp_path / "again", to="safetensors")
    assert result.left_out == ["_extra_state"]


@pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
def test_the_dtype_leaves_codes_scales_and_integers_alone(storage, tmp_path):
    torch.manual_seed(0)
    model = nn.ModuleDict({"plain": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)})
    model["four"] = bnb.nn.Linear4bit(64, 64, quant_storage=storage).to("cpu")
    model["eight"] = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")
    weights = model.state_dict()
    weights["fp8.weight"] = torch.randn(4, 4).to(torch.float8_e4m3fn)
    weights |= {"fp8.weight_scale_inv": torch.rand(1), "plain.mask": torch.ones(4).byte()}
    weights["four.weight"].view(torch.uint8)[:4] = 255  # codes may look like NaN
    assert {"four.weight.absmax", "eight.SCB"} < weights.keys()
    torch.save(weights, tmp_path / "model.pt")

    found = export(tmp_path / "model.pt", dtype=torch.bfloat16)
    assert found.keys() == weights.keys()
    for name, weight in weights.items():
        is_plain = name.startswith(("plain", "norm")) or name.endswith("bias")
        expected = weight.bfloat16() if is_plain and weight.is_floating_point() else weight
        assert found[name].dtype == expected.dtype, name
        assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (found[name], expected)))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_model_loads_unless_its_scales_or_its_config_are_missing(bits, tmp_path):
    llama().save_pretrained(tmp_path / "plain")
    quantization = transformers.BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4"
    )
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, device_map="cpu")
    model = load(tmp_path / "plain", quantization_config=quantization)
    model.config.save_pretrained(source := save("packed", tmp_path / "source", model))
    export(source)
    assert torch.equal(*(x(input_ids=TOKENS).logits for x in (load(tmp_path / "out"), model)))

    codes = {name: x for name, x in model.state_dict().items() if name.endswith(".weight")}
    torch.save(codes, tmp_path / "codes.pt")
    with pytest.raises(CheckpointError, match="lack their scales"):
        export(tmp_path / "codes.pt", config=source, overwrite=True)
    for path, message in ((source, "the config does not"), (tmp_path / "codes.pt", "holds codes")):
        with pytest.raises(CheckpointError, match=message):
            export(path, config=tmp_path / "plain", overwrite=True)


def test_the_base_model_s_config_does_not_pass_for_a_changed_model_s(tmp_path):
    (model := llama()).config.save_pretrained(base := tmp_path / "base")
    convert = functools.partial(tools.convert, to="safetensors", config=base, overwrite=True)
    assert not convert(save("packed", tmp_path / "same", model), tmp_path / "out").notes
    model.resize_token_embeddings(42, mean_resizing=False)
    (note,) = convert(save("packed", tmp_path / "grown", model), tmp_path / "out").notes
    assert "vocab_size of 40" in note

    model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    with pytest.raises(CheckpointError, match=r"peft model's weights.*adapter_config\.json"):
        convert(save("packed", tmp_path / "lora", model), tmp_path / "out")


def test_the_parts_of_a_tensor_subclass_are_kept_but_not_passed_off_as_a_model(tmp_path):
    parts = {"_up_qdata": torch.ones(4).char(), "_up_scale": torch.rand(4)}
    parts = {f"fc.{k}": x for k, x in (parts | {"up.quantization": torch.ones(2).byte()}).items()}
    torch.save(parts, source := tmp_path / "source")
    assert_same(export(source, dtype="float16"), parts)
    llama().config.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"'fc\.up' is a tensor subclass"):
        export(source, overwrite=True)


@pytest.mark.parametrize("order", [(2, 1, 0), (1, 0, 2), (0, 2, 1)])
def test_a_large_strided_weight_is_read_in_slabs(order, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_archive, "_MAX_SLAB_BYTES", 200)
    weights = {"w": torch.randn(4, 7, 23)[1:].permute(order)}
    torch.save(weights, tmp_path / "source")
    assert_same(export(tmp_path / "source"), weights)


def test_the_config_names_the_dtype_of_the_weights(tmp_path):
    part = {"model_type": "b", "torch_dtype": "float16"}
    config = {"model_type": "a", "torch_dtype": "float16", "text_config": part}
    config["quantization_config"] = {"dtype": "int8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"weight": torch.ones(4)}, source := tmp_path / "a.safetensors", {"codes": "kind"})
    export(source)
    wide = {"torch_dtype": "float32"}
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written == config | wide | {"text_config": part | wide}
    with safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert file.metadata() == {"codes": "kind", "format": "pt"}


LORA = {"r": 2, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "dora": lambda: peft.LoraConfig(**LORA, use_dora=True),
    "biases": lambda: peft.LoraConfig(**LORA, bias="all"),
    "own biases": lambda: peft.LoraConfig(**LORA, bias="lora_only"),
    "modules": lambda: peft.LoraConfig(**LORA, modules_to_save=["lm_head", "self_attn.o_proj"]),
    "tokens": lambda: peft.LoraConfig(**LORA, trainable_token_indices=[1, 2]),
    "embedding": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def assert_same_adapter(model, out):
    loaded = peft.PeftModel.from_pretrained(llama(attention_bias=True), out)
    assert torch.equal(*(x.eval()(input_ids=TOKENS).logits for x in (loaded, model)))


@pytest.mark.parametrize("weights", ["all", "trainable"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gets_peft_s_names(kind, weights, tmp_path):
    model = peft.get_peft_model(llama(attention_bias=True), ADAPTERS[kind]())
    stepped(model)
    fsdp_lowbit_state.save(source := tmp_path / "source", model, weights=weights)
    model.peft_config["default"].save_pretrained(source)
    found = export(source, max_shard_size=1)
    assert_same(found, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    assert_same_adapter(model, tmp_path / "out")


@pytest.mark.parametrize("has_names", [True, False])
def test_an_adapter_comes_with_the_base_weights_that_were_trained(has_names, tmp_path):
    model = peft.get_peft_model(llama(attention_bias=True), peft.LoraConfig(**LORA))
    model.add_adapter("other", peft.LoraConfig(**LORA))
    model.get_base_model().model.norm.requires_grad_()
    optimizer = stepped(model)
    state = get_state_dict(model, optimizer)[1] if has_names else optimizer.state_dict()
    torch.save({"model": model.state_dict(), "optimizer": state}, source := tmp_path / "source")
    notes = tools.convert(source, tmp_path / "whole", to="safetensors").notes
    assert any("no adapter_config.json" in note for note in notes)

    model.peft_config["default"].save_pretrained(tmp_path / "base")
    found = export(source, config=tmp_path / "base")
    assert not any("other" in name or "base_layer.weight" in name for name in found)
    assert_same_adapter(model, tmp_path / "out")


def test_a_subfolder_chooses_among_several_adapters(tmp_path):
    model = peft.get_peft_model(llama(attention_bias=True), peft.LoraConfig(**LORA))
    model.add_adapter("other", peft.LoraConfig(**LORA, modules_to_save=["lm_head"]))
    model.set_adapter("other")
    stepped(model)
    model.save_pretrained(tmp_path / "base")
    export(save("packed", tmp_path / "source", model), config=tmp_path / "base/other")
    assert_same_adapter(model, tmp_path / "out")
    export(tmp_path / "base/other")
    assert_same_adapter(model, tmp_path / "base/out")


def test_a_prompt_encoder_is_refused(tmp_path):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    fsdp_lowbit_state.save(source := tmp_path / "source", peft.get_peft_model(llama(), config))
    config.save_pretrained(source)
    with pytest.raises(CheckpointError, match="prompt encoder"):
        export(source)


def test_an_optimizer_chooses_among_several_models(tmp_path):
    models = {"a": llama(mlp_bias=True), "b": llama(attention_bias=True)}
    saved = {}
    for key, model in models.items():
        saved[key], saved[f"{key}_optimizer"] = get_state_dict(model, stepped(model))
    torch.save(saved, source := tmp_path / "source")
    for key, other in ("ab", "ba"):
        options = {"optimizer": f"{key}_optimizer", "overwrite": True}
        result = tools.convert(source, tmp_path / "out", to="safetensors", **options)
        assert_same(load_file(tmp_path / "out/model.safetensors"), models[key].state_dict())
        assert result.left_out == ["the optimizer state", other]


@pytest.mark.parametrize("steps", ["checkpoint-{}", "epoch-{}/hf"])
def test_the_newest_weights_of_a_run_without_optimizers(steps, tmp_path):
    for step in (10, 9):
        (folder := tmp_path / "run" / steps.format(step)).mkdir(parents=True)
        save_file({"step": torch.tensor(step)}, folder / "model.safetensors")
    torch.save({}, tmp_path / "run/training_args.bin")
    assert export(tmp_path / "run") == {"step": 10}


@pytest.mark.parametrize("damage", ["flip", "cut"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_source_is_refused(format, damage, tmp_path):
    export(source := save(format, tmp_path / "source", nn.Linear(256, 256)))
    file = max([source] if source.is_file() else source.iterdir(), key=os.path.getsize)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data if damage == "flip" else data[: len(data) // 2])
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"damaged|cut short"):
        export(source, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        ({"w": torch.tensor([1, torch.nan])}, {}, "'w' holds NaN"),
        (
            {"w": torch.tensor([1e5, -torch.inf])},
            {"dtype": "float16"},
            "too large for torch.float16",
        ),
        ({"w": torch.ones(1, dtype=torch.complex128)}, {}, "safetensors cannot hold"),
        ({"w": torch.ones(1), "q": nn.ReLU()}, {}, "'q' is a torch.nn"),
        ({"fc._flat_param": torch.ones(1)}, {}, "is a flat parameter"),
        (
            {"a": {"w": torch.ones(1)}, "b": {"w": torch.ones(1)}},
            {},
            r"\['a', 'b'\], none is known",
        ),
        ({"state": {}, "param_groups": []}, {}, "holds no weights"),
        ({"w": torch.ones(1)}, {"dtype": "int8"}, "Expected a dtype"),
        ({"w": torch.ones(1)}, {"max_shard_size": "big"}, "Expected a size"),
        ({"w": torch.ones(1)}, {"max_shard_size": 0}, "Expected a size"),
        ({"w": torch.ones(1)}, {"config": "nowhere"}, "'nowhere' has neither"),
        ({"w": torch.ones(1)}, {"to": "dcp", "dtype": "float16"}, "need --to safetensors"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(saved, options, message, tmp_path):
    torch.save(saved, source := tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=message):
        tools.convert(source, tmp_path / "out", **{"to": "safetensors"} | options)
    assert os.listdir(tmp_path) == ["model.pt"]


def test_a_mask_may_hold_infinity_but_a_trained_weight_may_not(tmp_path):
    model = llama()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    optimizer = stepped(model)
    source = save("torch", tmp_path / "source", model, optimizer)
    assert export(source, dtype="float16")["mask"].tolist() == [0, -torch.inf]
    model.lm_head.weight.data[0] = torch.inf
    with pytest.raises(CheckpointError, match=r"'lm_head\.weight' holds NaN or infinity"):
        export(save("torch", source, model, optimizer), overwrite=True)


def test_only_an_earlier_export_is_replaced_and_never_by_half(tmp_path, monkeypatch):
    (model := llama()).save_pretrained(base := tmp_path / "base")
    (base / "tokenizer.json").write_text("{}")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tools.jinja").write_text("text")
    source, out = save("torch", tmp_path / "source", model), tmp_path / "out"
    export(source, config=base, max_shard_size="4KB")
    before = contents(tmp_path)

    def no_space(*args):
        raise OSError(28, "No space left on device")

    with pytest.raises(CheckpointError, match="--overwrite"):
        export(source, config=base)
    with pytest.raises(CheckpointError, match=r"also holds .*'tokenizer\.json'"):
        export(source, overwrite=True)
    with pytest.raises(CheckpointError, match="never changed"):
        tools.convert(source, base, to="safetensors", config=base, overwrite=True)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", no_space)
        with pytest.raises(CheckpointError, match="No space left"):
            export(source, config=base, overwrite=True)
    assert contents(tmp_path) == before

    export(source, config=base, overwrite=True)
    assert [x.relative_to(out) for x in sorted(contents(out))] == [
        x.relative_to(base) for x in sorted(contents(base))
    ]


GROWTH_OF_AN_EXPORT = """
import sys
import torch

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

before = peak()
from fsdp_lowbit_state import tools
from fsdp_lowbit_state.runtime import threads

threads.CORES = threads.MAX_THREADS  # each has its own chunks
tools.convert(*sys.argv[1:], to="safetensors", dtype="bfloat16")
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_model_larger_than_the_memory_limit(format, tmp_path):
    """One weight alone has 576 MiB. It is tied, so it is also compared with its copy."""
    model = nn.Module()
    model.embed_tokens, model.lm_head = nn.Module(), nn.Module()
    weight = nn.Parameter(torch.arange(36 << 10).float()[:, None].repeat(1, 4096))
    if format == "torch":
        weight.data = weight.data.T  # a file of torch.save keeps the strides
    model.embed_tokens.weight = model.lm_head.weight = weight
    model.layers = nn.ParameterList(torch.full((2048, 2048), 0.5 * n) for n in range(8))
    source = save(format, tmp_path / "source", model)
    config = {"model_type": "any", "tie_word_embeddings": True}
    Path(source if source.is_dir() else tmp_path, "config.json").write_text(json.dumps(config))

    command = [sys.executable, "-c", GROWTH_OF_AN_EXPORT, source, tmp_path / "out"]
    assert int(subprocess.check_output(command)) < 256 << 10
    found = load_file(tmp_path / "out/model.safetensors")
    assert found.keys() == dict(model.named_parameters()).keys()
    assert all(torch.equal(found[name], x.bfloat16()) for name, x in model.named_parameters())
    del found
    shutil.rmtree(tmp_path)
