"""The manual's commands run, and its links lead somewhere."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from gtscale.cli import agp, main
from gtscale.config import Config, load_config
from tests.conftest import ROOT
from tests.ranks import torchrun_command

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {"gtscale": main.app, "agp": agp.app, "gtscale.agp": agp.app}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    lines += [line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")]
    return [words for line in lines if (words := shlex.split(line.split(" > ")[0], comments=True))]


def needs_nothing_else(words):
    """Neither a download, a cluster, nor a file that the reader is to supply."""
    if words[:2] == ["agp", "plan"]:
        return any(word.endswith("-nvlink") for word in words)
    return words[:2] == ["gtscale", "verify"]


@pytest.fixture
def run(tmp_path):
    """Runs a command as typed, in a folder like a fresh checkout."""
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    programs = str(Path(sys.executable).parent)
    environment = os.environ | {"PATH": programs + os.pathsep + os.environ["PATH"], "GLOO_SOCKET_IFNAME": "lo"}

    def run(words):
        if words[0] == "torchrun":  # on loopback
            words = [*torchrun_command(int(words[2])), *words[3:]]
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
        return done.stdout

    return run


def test_the_readmes_tour(run, tmp_path):
    printed = [run(words) for words in commands(ROOT / "README.md") if words[0] != "make"]
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 4001
    assert (tmp_path / "runs" / "tour" / "report.html").is_file()
    assert "torchrun" in printed[-1]


def test_the_other_commands_that_need_nothing_else(run):
    found = [words for page in PAGES[1:] for words in commands(page) if needs_nothing_else(words)]
    assert len(found) >= 3
    for words in found:
        assert run(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
            if words[2:] and words[2].endswith(".yaml"):
                load_config(ROOT / words[2], [word for word in words[3:] if "=" in word and word[0] != "-"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_config_is_valid(page, tmp_path):
    for block in blocks(page, "yaml"):
        path = tmp_path / "job.yaml"
        path.write_text(block if "data" in yaml.safe_load(block) else block + "data: {name: synthetic}\n")
        assert isinstance(load_config(path), Config)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
