"""A grid is read as the manual says, and checked before any run starts."""

import re
import shlex
from pathlib import Path

import pytest

from gtscale.config import load_config
from gtscale.sweep.grid import parse_grid, plan
from tests.commands import TINY
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 3e-3", ["1e-3", "3e-3"]),
        ("[a,b]", ["[a,b]"]),
        ("[],[a],[a,[b,c]]", ["[]", "[a]", "[a,[b,c]]"]),
        ("{a: 1, b: [2,3]},null", ["{a: 1, b: [2,3]}", "null"]),
        ('",",.', ['","', "."]),
        (r"""["a]","b\",c"],'it''s,one'""", [r'["a]","b\",c"]', "'it''s,one'"]),
        ("ann's.csv,bob's.csv", ["ann's.csv", "bob's.csv"]),
        ("a=1/x.csv,a=2/x.csv", ["a=1/x.csv", "a=2/x.csv"]),
    ],
)
def test_only_a_comma_outside_brackets_and_quotes_separates_values(text, values):
    assert parse_grid([f"key={text}"]) == {"key": values}


def test_the_grids_of_the_manual_are_valid():
    page = (ROOT / "docs/sweeps.md").read_text()
    words = [shlex.split(cell)[0] for cell in re.findall(r"^\| `(\S+=.*?)` \|", page, re.MULTILINE)]
    words += [word for line in re.findall(r"gtscale sweep CONFIG (.*?) --", page) for word in line.split()]
    assert len(words) > 10
    for word in words:
        [(key, values)] = parse_grid([word]).items()
        for value in values:
            load_config(None, ["data.edges=e.csv", "data.nodes=n.csv", f"{key}={value}"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.epoch=1,2", "Did you mean train.epochs?"),
        ("train.lr=1e-3,-1", "Override train.lr=-1"),
        ("model.hidden=16,20 model.heads=4,8", "hidden (20) must be a multiple of heads (8)"),
        ("train.lr=1e-3,0.001", "train.lr=1e-3 and train.lr=0.001 are the same job"),
        ("train.lr=1 train.lr=2", "as in train.lr=1,2"),
        ("train.lr=1,", "has an empty value"),
        ("train.lr=1 2", "'2' names no key"),
        ("data.fractions=[0.5,0.2,0.3", "Check its brackets"),
        ("output=a,b", "use --out FOLDER"),
        ("data.path=absent.npz", "give exactly one of"),
        ("data.integer_ids=false,true", "only applies to tables"),  # Only loading the graph shows this.
        (" ".join(f"model.args.{name}=0,1,2,3,4,5,6,7,8,9" for name in "abcdefghi"), "the limit is 10,000"),
        ("--ranks 2 --launcher true", "--ranks has no effect"),
        ("--launcher 'a", "Check its quotes"),
    ],
)
def test_a_mistake_stops_the_sweep_before_any_run(command, words, message):
    ended = command(f"gtscale sweep {TINY} {words} --out out")
    assert ended.status == 2 and message in ended.err
    assert not Path("out").exists()


def test_a_sweep_is_not_run_by_each_rank(command, monkeypatch):
    from gtscale.cli.sweep import sweep
    from gtscale.errors import UserError

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(UserError, match="without torchrun"):
        sweep(TINY.split(), Path("out"))


def test_a_folder_is_named_after_the_settings_and_the_contents_of_the_data(tmp_path):
    def folders(*words):
        grid = parse_grid(["data.labels=random", *words])
        return [point.folder for point in plan(None, grid, tmp_path)]

    first, moved = tmp_path / "first.csv", tmp_path / "moved.csv"
    for path in (first, moved):
        path.write_text("source,target\n" + "".join(f"{node},{node + 1}\n" for node in range(20)))
    [folder] = folders(f"data.edges={first}")
    assert folders(f"data.edges={moved}", "train.lr=0.003", "train.checkpoint_every=7") == [folder]

    wider = folders(f"data.edges={first}", "train.epochs=200,100", "data.split=0,1", "train.seed=0,1")
    assert wider[0] == folder and len(set(wider)) == 8
    first.write_text(first.read_text() + "3,9\n")
    assert folders(f"data.edges={first}") != [folder]
