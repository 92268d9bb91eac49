"""A library that has changed gives one clear error, and only to those who use that feature."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import state_dict as dcp_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import fsdp_lowbit_state
from fsdp_lowbit_state import (
    UnsupportedVersionError,
    load,
    make_fsdp_checkpointable,
    save,
    tools,
)
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.features import Feature, Library
from support.optimizers import OPTIMIZERS
from support.ranks import run_ranks
from support.resume import check_resume
from support.training import Setup

PACKAGE = Path(fsdp_lowbit_state.__file__).parent
FEATURES = {name: x for name, x in vars(upstream).items() if isinstance(x, Feature)}


def rename(path):
    """Take a name away, as a new release might. Only for ranks that are not used again."""
    module, _, name = path.partition(":")
    *owners, name = name.split(".")
    delattr(pkgutil.resolve_name(f"{module}:{'.'.join(owners)}"), name)


def stepped(name="torch.AdamW"):
    model = torch.nn.Linear(64, 64)
    optimizer = OPTIMIZERS[name](model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    return model, optimizer


def refusal(library, path):
    version = re.escape(pkgutil.resolve_name(library).__version__)
    return pytest.raises(
        UnsupportedVersionError,
        match=rf"{library} {version}: .*{re.escape(path)}.*works with {library} [\d.]+ to [\d.]+",
    )


def is_patched(function):
    return function.__code__.co_filename.endswith("patching.py")


def call_without(library, path, name):
    _, optimizer = stepped(name)
    before = type(optimizer), set(vars(optimizer)), len(optimizer._optimizer_step_post_hooks)
    rename(path)
    for _ in range(2):
        with refusal(library, path.partition(":")[0]):
            make_fsdp_checkpointable(optimizer)
    assert before == (
        type(optimizer),
        set(vars(optimizer)),
        len(optimizer._optimizer_step_post_hooks),
    )
    assert not is_patched(dcp_state_dict._get_optim_state_dict)


@pytest.mark.parametrize(
    ("library", "path", "name"),
    [
        ("torch", upstream.load_optim_state_dict.path, "bnb.AdamW8bit"),
        ("torch", upstream.set_element.path, "torch.AdamW"),
        ("torch", upstream.tensor_meta.path, "ao.AdamW8bit"),
        ("torchao", upstream.torchao_adam.path, "ao.AdamW8bit"),
        ("bitsandbytes", upstream.bnb_optimizer.path, "bnb.AdamW8bit"),
    ],
)
def test_the_call_is_refused_before_anything_changes(library, path, name):
    run_ranks(1, call_without, library, path, name, fresh=True)


def use_packed_without_stock_routes(folder):
    rename(path := upstream.load_optim_state_dict.path)
    model, optimizer = stepped("bnb.AdamW8bit")
    save(folder, model, optimizer)
    assert not load(folder, model, optimizer).requantized
    with refusal("torch", path):
        dcp_state_dict.get_state_dict(model, optimizer)


def test_packed_checkpoints_do_not_need_the_stock_routes(tmp_path):
    run_ranks(1, use_packed_without_stock_routes, tmp_path, fresh=True)


def use_fsdp2_without_the_rest(folder):
    import accelerate
    import transformers

    for entry in (upstream.fsdp1_units, upstream.save_fsdp_model):
        rename(entry.path)
    for route in ("dcp", "packed"):
        (folder / route).mkdir(exist_ok=True)
        check_resume(Setup("bnb.AdamW8bit", "fsdp2"), route, folder / route)

    with refusal("torch", upstream.fsdp1_units.path):
        FSDP.optim_state_dict(*stepped())
    for call in (
        fsdp_lowbit_state.enable,
        lambda: accelerate.Accelerator.save_state(None, folder),
        lambda: transformers.Trainer.train(None),
    ):
        with refusal("accelerate", upstream.save_fsdp_model.path):
            call()
    assert not is_patched(accelerate.utils.load_fsdp_model)
    assert not is_patched(transformers.Trainer._save_checkpoint)


def test_only_the_features_that_are_used_fail(tmp_path):
    run_ranks(2, use_fsdp2_without_the_rest, tmp_path, fresh=True)


def convert_without_a_name(folder):
    save(folder / "packed", *stepped())
    rename(upstream.storage_info.path)
    assert tools.verify(folder / "packed").ok
    with refusal("torch", upstream.storage_info.path):
        tools.convert(folder / "packed", folder / "dcp", to="dcp")
    assert not (folder / "dcp").exists()


def test_a_tool_blames_the_library_and_not_the_checkpoint(tmp_path):
    run_ranks(1, convert_without_a_name, tmp_path, fresh=True)


class Planner:
    def __init__(self):
        self._mappings = {}

    def plan(self, inserted, items):
        return items


def moved_argument(original, self, items): ...


@pytest.mark.parametrize(
    ("name", "details", "problem"),
    [
        ("Planner", {"members": "_mappings _renamed"}, "has no '_renamed'"),
        ("Planner.plan", {"members": "items renamed"}, "has no 'renamed'"),
        ("Planner.plan", {"around": moved_argument}, "takes other arguments"),
        ("Planner.plan", {"arguments": "self inserted"}, "takes other arguments"),
        ("Planner.gone", {"since": "2.0"}, "is missing"),
    ],
)
def test_changes_other_than_a_rename_are_noticed(name, details, problem):
    feature = Feature(Library("torch", "1", "2"), "planning")
    feature.add(f"{__name__}:{name}", "A test.", **details)
    feature.add(f"{__name__}:Planner.later", "Not in this release yet.", since="99")
    with pytest.raises(UnsupportedVersionError, match=rf": [\w.:]+ {problem}\. It works"):
        feature.require()


def test_another_library_s_wrapper_passes_the_checks_and_outlasts_our_patch(monkeypatch):
    def wrap_plainly(label):
        inner = Planner.plan
        monkeypatch.setattr(
            Planner, "plan", lambda *args, **kwargs: [label, *inner(*args, **kwargs)]
        )

    wrap_plainly("before")
    feature = Feature(Library("torch", "1", "2"), "planning")
    entry = feature.add(f"{__name__}:Planner.plan", "A test.", members="items")
    entry.patch(lambda original, self, *args: ["ours", *original(self, *args)])
    feature.install()
    wrap_plainly("after")
    assert Planner().plan(None, []) == ["after", "ours", "before"]
    feature.uninstall()
    assert Planner().plan(None, []) == ["after", "before"]


def test_a_missing_dependency_is_not_blamed_on_the_library():
    with pytest.raises(ModuleNotFoundError, match="absent"):
        Feature(Library("torch", "1", "2"), "planning", "absent").require()


@pytest.mark.parametrize(
    "name", sorted(FEATURES.keys() - {"FLASHOPTIM", "MEGATRON", "TRANSFORMER_ENGINE"})
)
def test_the_installed_libraries_have_every_entry(name):
    FEATURES[name].require()  # the others run in their own tests, which can import them
    assert all(entry.reason.endswith(".") for entry in FEATURES[name].entries)


def test_the_stated_releases_are_the_tested_ones():
    def pins(name):
        text = (Path(__file__).parents[1] / name).read_text()
        return dict(re.findall(r"^(\S+)==(\d+\.\d+)", text.replace("-", "_"), re.M))

    oldest, newest = (pins(f"versions/{x}.txt") | pins("no-deps.txt") for x in ("oldest", "newest"))
    for library in {feature.library for feature in FEATURES.values()}:
        name = library.module.replace(".", "_")
        assert (library.oldest, library.newest) == (oldest[name], newest[name])


def private_names(tree):
    """The private names that a module uses of other objects, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=module, names=names):
                used |= {*module.split("."), *(alias.name for alias in names)}
            case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.FunctionDef(name=name) if not node.decorator_list or "upstream" not in (
                ast.unparse(node.decorator_list[0])
            ):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "replaced"),
                args=[_, ast.Constant(value=name), *_],
            ):
                used.add(name)
    return {name for name in used if re.fullmatch(r"_[^_].*", name)}, defined


def test_every_private_name_that_we_use_is_in_the_table():
    found = [private_names(ast.parse(path.read_text())) for path in PACKAGE.rglob("*.py")]
    used, defined = (set().union(*sets) for sets in zip(*found, strict=True))
    of_python = {"_replace", "_asdict", "_exit"}
    listed = set(re.findall(r"\w+", Path(upstream.__file__).read_text()))
    assert "_fqns" in used
    assert used - defined - of_python - listed == set()
