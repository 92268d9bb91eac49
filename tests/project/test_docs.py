"""The manual's code runs, and its links and lists are whole."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

import fsdp_lowbit_state
from fsdp_lowbit_state import cli, tools
from support import any_optimizer, flashoptim, frameworks, megatron, transformer_engine
from support.ranks import run_ranks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYOUT_TITLES = ("One process", "DDP", "FSDP2", "FSDP1", "FSDP1, flat parameters")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def given_names(page):
    """What a page takes for granted: the reader's model and data, and an earlier checkpoint."""
    model = frameworks.llama(0)
    optimizer = torch.optim.AdamW(model.parameters())
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    names = {"model": model, "optimizer": optimizer, "data": data}
    if page.stem in ("README", "cli"):
        model(**{key: torch.tensor([ids]) for key, ids in data[0].items()}).loss.backward()
        optimizer.step()
        os.makedirs("run/checkpoint-500")
        torch.save(optimizer.state_dict(), "run/checkpoint-500/optimizer.pt")
    elif page.stem == "lightning":
        job = frameworks.Job("Lightning", "fsdp1", "sharded", "bnb.AdamW8bit")
        names["module"] = frameworks.Module(job, frameworks.Result())
    elif page.stem == "flashoptim":
        flashoptim.load()
        model.to("sim")
    elif page.stem == "megatron":
        megatron.load()
    elif page.stem == "transformer-engine":
        transformer_engine.load()
    return names


def run_page(page, folder):
    os.chdir(folder)
    os.environ.update(MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")
    sys.argv[1:] = []
    names = given_names(page)
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("fsdp-lowbit-state "):
            assert cli.main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path):
    # The stand-ins for these two libraries' kernels are for the CPU.
    backend = "gloo" if page.stem in ("megatron", "transformer-engine") else "simccl"
    run_ranks(1, run_page, page, tmp_path, backend=backend, fresh=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
    text = (ROOT / "docs" / "api.md").read_text()
    for name in (*fsdp_lowbit_state.__all__, *tools.__all__):
        assert re.search(rf"`{name}[`(]", text), name


def optimizer_table():
    layouts = dict(zip(any_optimizer.EVERYWHERE, LAYOUT_TITLES, strict=True))
    lines = [f"| Package | Optimizer | {' | '.join(layouts.values())} |", "|---" * 7 + "|"]
    for name, row in any_optimizer.PUBLISHED.items():
        package, optimizer = name.split()
        marks = ["yes" if layout in row.layouts else "-" for layout in layouts]
        lines.append(f"| {package} | `{optimizer}` | {' | '.join(marks)} |")
    return "\n".join(lines)


def test_the_readme_s_table_of_optimizers_is_the_tests_own():
    assert f"\n\n{optimizer_table()}\n\n" in PAGES[0].read_text(), optimizer_table()
