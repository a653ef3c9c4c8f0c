"""The manual's commands and Python run, its links lead somewhere, and it builds as a site."""

import html
import importlib.util
import json
import re
import runpy
import shlex
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from typer.main import get_command

import gtscale
from gtscale.cli import agp, main
from gtscale.config import Config, load_config
from gtscale.config.fields import schema_fields
from gtscale.config.roles import Role
from tests.agp.test_import import NEW as ALL_GATHER_LOG
from tests.conftest import PUBLIC_PACKAGES, ROOT
from tests.ranks import launch, launch_forked
from tests.released.write_interface import INTERFACE

README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# The README and the tutorial run as typed, in tests of their own.
GUIDES = [page for page in PAGES if page not in (README, TUTORIAL)]
PROGRAMS = {"gtscale": main.app, "agp": agp.app, "gtscale.agp": agp.app}

# These are only parsed. Every other command is run, so one that reads a new file needs a stand-in in `checkout`.
NOT_RUN = {
    "installs": r"^(make|pip|python -m pip) ",
    "builds the site, as a test below does": r"^mkdocs ",
    "only changes the shell": r"^(export|source) ",
    "needs Slurm or other hosts; test_launch_scripts.py runs these scripts": r"^(sbatch |launch/)",
    "starts a process for each of many runs; tests/sweep checks its grid": r"gtscale sweep ",
    "is a benchmark": r"^(python|torchrun --nproc-per-node \d+) -m experiments\.",
    "downloads a large graph": r"gtscale (train|prepare|verify) .*(ogbn-|reddit)",
}
PLACEHOLDERS = {"CONFIG": "configs/quickstart.yaml", "PROFILE": "a100-nvlink", "RUN": "runs/churn"}
# In the guides, these arguments are added to keep a command short and off the network.
SHORTENED = {
    "gtscale train": ["train.epochs=2", "data.download=false"],
    "agp profile": ["--quick", "--hidden=8", "model.layers=1"],
}
NODES = 60  # of each stand-in graph

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def fenced(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for name, text in fenced(page) if name == language]


def commands(page):
    """Return the words of each command on a page, in order."""
    lines = []
    for language, block in fenced(page):
        if language == "sh":
            lines += block.replace("\\\n", "").splitlines()
        elif language in ("console", ""):
            lines += re.findall(r"^\$ (.*)", block, re.MULTILINE)
    return [words for line in lines if (words := shlex.split(line.split(" > ")[0], comments=True))]


def can_run(words):
    return not re.search("|".join(NOT_RUN.values()), " ".join(words))


def runnable(page):
    return list(filter(can_run, commands(page)))


def commands_by_page():
    """Return the guides' commands, and those of the first release's manual that no page has any longer."""
    current = [words for page in PAGES for words in commands(page)]
    released = [words for page in json.loads(INTERFACE.read_text())["commands"].values() for words in page]
    dropped = [words for words in released if words not in current and can_run(words)]
    return {page.name: runnable(page) for page in GUIDES if runnable(page)} | {"version 0.1.0": dropped}


def fresh_checkout(folder):
    for name in ("configs", "examples"):
        (folder / name).symlink_to(ROOT / name)
    return folder


def run(words, folder, start=launch_forked):
    """Return what the command printed. Ranks are on loopback, and at most two."""
    words = [PLACEHOLDERS.get(word, word) for word in words]
    words = [name for word in words for name in (sorted(folder.glob(word)) if word.endswith("*") else [word])]
    if words[0] == "torchrun":
        assert words[1] == "--nproc-per-node"
        done = start(*words[3:], ranks=min(int(words[2]), 2), cwd=folder)
    elif words[0] == "python":
        done = start(*words[1:], cwd=folder)
    else:
        done = start(Path(sysconfig.get_path("scripts"), words[0]), *words[1:], cwd=folder)
    assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Make a checkout with small stand-ins for the files that a reader would download or bring."""
    folder, random = fresh_checkout(tmp_path_factory.mktemp("checkout")), np.random.default_rng(0)
    edges, features, labels = random.integers(NODES, size=(300, 2)), random.random((NODES, 3)), np.arange(NODES) % 2
    for name in ("tolokers", "twitch-de"):
        (folder / "data" / name).mkdir(parents=True)
    for name in ("graph.npz", "data/tolokers/tolokers.npz"):
        np.savez(folder / name, edges=edges, node_features=features, node_labels=labels)
    for place in (folder, folder / "data/twitch-de"):
        pd.DataFrame(edges, columns=["from", "to"]).to_csv(place / "DE_edges.csv", index=False)
        nodes = pd.DataFrame(features, columns=["days", "views", "partner"]).assign(mature=labels)
        nodes.to_csv(place / "DE_target.csv", index_label="new_id")
    pd.DataFrame(edges[:5, ::-1], columns=["source", "target"]).to_csv(folder / "candidates.csv", index=False)
    (folder / "twitch.yaml").write_text(blocks(ROOT / "docs/data.md", "yaml")[0])
    (folder / "all_gather.log").write_text(ALL_GATHER_LOG)
    (folder / "alltoall.log").write_text(ALL_GATHER_LOG.replace("all_gather_perf", "alltoall_perf"))
    run(["gtscale", "train", "twitch.yaml", "train.epochs=2", "output=runs/churn"], folder)
    return folder


@pytest.mark.slow
def test_the_readmes_tour(tmp_path):
    """The commands run as typed, and with the real torchrun."""
    fresh_checkout(tmp_path)
    printed = [run(words, tmp_path, launch if words[0] == "torchrun" else launch_forked) for words in runnable(README)]
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 4001
    assert (tmp_path / "runs" / "tour" / "report.html").is_file()
    assert "torchrun" in printed[-1]


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    """A reader saves its files in an empty folder, and types its commands."""
    for name, text in re.findall(r"Save it as\s`(\S+)`:\n\n```\w+\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        (tmp_path / name).write_text(text)
    printed = "".join(run(words, tmp_path) for words in commands(TUTORIAL))

    def without_numbers(text):  # Times, scores and the instruction set vary between machines.
        return re.sub(r"backend .*|store .*|[\d.]*\d", "#", text)

    shown = [line for block in blocks(TUTORIAL, "console") for line in block.splitlines()]
    lines = {" ".join(line.split()) for line in without_numbers(printed).splitlines()}
    assert {" ".join(without_numbers(line).split()) for line in shown if not line.startswith(("$", "..."))} <= lines

    users, follows = pd.read_csv(tmp_path / "users.csv", index_col="user"), pd.read_csv(tmp_path / "follows.csv")
    leaves = follows.join(users, on="follower").groupby("followed")["visits"].mean() < 10
    predicted = pd.read_csv(tmp_path / "predictions.csv", index_col="id")["prediction"] == "yes"
    unknown = users.index[users["churned"].isna()]
    assert len(unknown) == 100 and (predicted[unknown] == leaves[unknown]).mean() > 0.85

    def losses(name):
        return [json.loads(line)["loss"] for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]

    assert len(losses("runs/churn")) == 60
    assert losses("runs/two-ranks") == pytest.approx(losses("runs/churn")[:5], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("page", commands_by_page())
def test_the_commands_run(page, checkout, tmp_path):
    shutil.copytree(checkout, tmp_path, symlinks=True, dirs_exist_ok=True)
    for words in commands_by_page()[page]:
        added = [word for name, more in SHORTENED.items() if name in " ".join(words) for word in more]
        assert run(words + added, tmp_path), words


@pytest.mark.parametrize(
    "page", [page for page in [README, *GUIDES] if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_runs(page, tmp_path, monkeypatch):
    """A page's blocks run in order. They may take these names for granted."""
    from torch_geometric.data import Data

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    edge_index, (q, k, v) = torch.randint(NODES, (2, 300)), torch.randn(3, NODES, 8, 16)
    data = Data(torch.randn(NODES, 4), edge_index, y=torch.arange(NODES) % 2)
    names = {"gtscale": gtscale, "edge_index": edge_index, "num_nodes": NODES, "q": q, "k": k, "v": v, "data": data}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


@each_page
def test_every_command_names_real_programs_options_and_keys(page):
    for words in commands(page):
        if "-m" in words:
            words = words[words.index("-m") + 1 :]
        if words[0].startswith("experiments."):
            assert importlib.util.find_spec(words[0]), words
        for word in words:
            if re.match(r"(configs|examples|launch|profiling)/", word):
                assert (ROOT / word).is_file(), words
        if words[0] in PROGRAMS:
            command = get_command(PROGRAMS[words[0]]).commands[words[1]]
            command.make_context(words[1], words[2:])  # It raises on an unknown option.
            if words[2:] and re.fullmatch(r"(configs|examples)/.*\.yaml", words[2]):
                load_config(ROOT / words[2], [word for word in words[3:] if "=" in word and word[0] != "-"])


@each_page
def test_every_config_is_valid(page, tmp_path):
    for block in blocks(page, "yaml"):
        path = tmp_path / "job.yaml"
        path.write_text(block if "data" in yaml.safe_load(block) else block + "data: {name: synthetic}\n")
        assert isinstance(load_config(path), Config)


@each_page
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


def test_every_environment_variable_and_role_is_explained():
    source = "".join(path.read_text() for path in (ROOT / "gtscale").rglob("*.py"))
    variables, page = set(re.findall(r"GTSCALE_\w+", source)), (ROOT / "docs/environment.md").read_text()
    assert "GTSCALE_CACHE" in variables and {name for name in variables if f"| `{name}` |" not in page} == set()
    page = (ROOT / "docs/config.md").read_text()
    assert [role for role in Role if f"| {role.name.lower().replace('_', ' ')} |" not in page] == []


def test_the_table_of_keys_is_current():
    table = runpy.run_path(str(ROOT / "docs/site/hooks.py"))["key_reference"]()
    assert table in (ROOT / "docs/config.md").read_text(), "run `make format`"


@pytest.mark.slow
def test_the_site_builds_strictly_with_whole_references(tmp_path):
    done = launch_forked("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr

    def text(name):
        body = (tmp_path / f"{name}.html").read_text().partition('role="main"')[2]
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split())

    api, options, keys = text("api"), text("commands"), text("config")
    public = [f"{package}.{name}" for package in PUBLIC_PACKAGES for name in importlib.import_module(package).__all__]
    assert [name for name in public if name not in api] == []
    assert ">>> from gtscale.config import load_config" in api
    assert [key for key in schema_fields(Config) if key not in keys] == []
    assert "train.epochs 200 The number of epochs." in keys and "It must be ≥ 1. duration" in keys
    assert "One of fp32, tf32, bf16. adjustable" in keys
    assert all(word in options for word in ("gtscale doctor", "agp import", "--embeddings", "--min-efficiency"))
