"""`gtscale sweep` trains, survives failures and signals, and tabulates what its runs wrote."""

import csv
import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gtscale.files import locked
from tests.commands import TINY
from tests.ranks import ON_LOOPBACK, SECONDS, exit_code, forked

SWEEP = f"gtscale sweep {TINY} model.layers=1 model.hidden=8 parallel.cluster=cpu.json --out out"


def rows():
    with Path("out/results.csv").open() as file:
        return list(csv.DictReader(file))


def script(text):
    path = Path("launcher.sh").absolute()
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def trained_here(command, line):
    """Let a sweep write its runs' configs, train those in this process to save time, and run the sweep again."""
    assert command(f"{line} --launcher true").status == 1
    for row in rows():
        if row["status"] != "finished":
            assert command(f"gtscale train out/{row['folder']}/config.yaml").status == 0
    return command(f"{line} --launcher false")


def wait_for(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def starred(printed):
    return [line.split()[1:] for line in printed.splitlines() if line.startswith("*  ")]


@pytest.mark.parametrize(("task", "best"), [("multiclass", "idxmax"), ("regression", "idxmin")])
def test_the_tables_give_the_mean_and_deviation_of_the_repeats(command, task, best):
    line = f"{SWEEP} train.epochs=3 data.task={task} train.lr=1e-5,3e-2 data.split=0,1 train.seed=0,1"
    ended = trained_here(command, line)
    assert ended.status == 0 and "8 runs, 8 already finished" in ended.out

    table = pd.read_csv("out/results.csv", dtype={"train.lr": str})
    summaries = [json.loads(Path("out", folder, "summary.json").read_text()) for folder in table["folder"]]
    assert [[float(row["val"]), float(row["test"])] for row in rows()] == [
        [run["val"], run["test"]] for run in summaries
    ]
    for name in summaries[0]["scores"]["test"]:
        assert table[f"test_{name}"].tolist() == pytest.approx([run["scores"]["test"][name] for run in summaries])
    latex = Path("out/results.tex").read_text()
    for rate, runs in table.groupby("train.lr"):
        val, test = (f"{np.mean(runs[part]):.4f} ± {np.std(runs[part], ddof=1):.4f}" for part in ("val", "test"))
        assert f"{rate} {summaries[0]['metric']} 4 {val} {test}" in " ".join(ended.out.split())
        assert test.replace("±", r"$\pm$") in latex
    winner = getattr(table.groupby("train.lr")["val"].mean(), best)()
    assert [row[0] for row in starred(ended.out)] == [winner]
    assert latex.count(r"\textbf{") == 5 and rf"\textbf{{{winner}}}" in latex


def test_selection_ignores_test_scores_incomplete_settings_and_other_graphs(command):
    line = f"{SWEEP} train.epochs=1 data.synthetic.classes=2,3 train.lr=1,2 train.seed=0,1"
    trained_here(command, line)
    for row, val in zip(rows(), [0.5, 0.5, 0.9, 0.2, 0.1, 0.1, 0.9, None], strict=True):
        path = Path("out", row["folder"], "summary.json")
        if val is None:
            path.unlink()
        else:
            path.write_text(json.dumps(json.loads(path.read_text()) | {"val": val, "test": 1 - val}))
    ended = command(f"{line} --launcher false")
    assert [row[:2] for row in starred(ended.out)] == [["2", "2"], ["3", "1"]]
    assert "1 of 2" in ended.out and ended.status == 1


def test_scores_of_different_positive_classes_do_not_compete(command):
    line = f"{SWEEP} train.epochs=1 data.task=binary data.synthetic.classes=2 train.metric=f1 train.positive_class=0,1"
    assert [row[0] for row in starred(trained_here(command, line).out)] == ["0", "1"]


def test_a_mean_says_if_some_repeats_have_no_score(command):
    trained_here(command, line := f"{SWEEP} train.epochs=1 train.seed=0,1")
    for row, fields in zip(rows(), [{"val": None}, {"val": 0.25, "warnings": ["one", "two"]}], strict=True):
        path = Path("out", row["folder"], "summary.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    ended = command(line)
    assert "0.2500 (1 of 2)" in ended.out and "no setting is selected" in ended.out
    assert rows()[1]["warnings"] == "one; two"


@pytest.mark.parametrize("change", ["train.epochs=41", "train.patience=null"])
def test_a_run_that_was_continued_by_hand_is_left_out_and_left_alone(command, change):
    trained_here(command, line := f"{SWEEP} train.epochs=40 train.patience=1 train.eval_every=1 train.lr=1e-9")
    config = Path("out", rows()[0]["folder"], "config.yaml")
    more = "train.patience=50" if "epochs" in change else ""
    assert command(f"gtscale train {config} {more} {change}").status == 0
    before, ended = config.read_text(), command(f"{line} --launcher false")
    assert ended.status == 1 and f"continued outside the sweep, with {change}" in ended.err
    assert [(row["status"], row["val"]) for row in rows()] == [("changed", "")] and config.read_text() == before


def test_the_same_command_restores_a_damaged_summary(command):
    trained_here(command, line := f"{SWEEP} train.epochs=1")
    before = rows()
    Path("out", before[0]["folder"], "summary.json").write_text("{")
    assert "run 1/1" in command(f"{line} --launcher false").out and "is damaged" in rows()[0]["error"]
    assert trained_here(command, line).status == 0 and rows() == before


def test_a_wider_grid_trains_only_its_new_runs(command):
    trained_here(command, f"{SWEEP} train.epochs=1 train.lr=1e-3")
    ended = command(f"{SWEEP} train.epochs=1 train.lr=3e-3,0.001 model.dropout=0.2,0 --launcher false")
    assert "4 runs, 1 already finished" in ended.out and "run 3/4" not in ended.out
    assert [row["status"] for row in rows()] == ["failed", "failed", "finished", "failed"]


@pytest.mark.slow
def test_the_sweep_goes_on_after_a_run_that_is_killed(command):
    Path("brittle.py").write_text(
        "import os, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, fault, **sizes):\n"
        "        if fault == 'kill': os.kill(os.getpid(), 9)\n"
        "        super().__init__(4, 8)\n"
        "    def forward(self, x, edge_index): return super().forward(x)\n"
    )
    ended = command(f"{SWEEP} train.epochs=2 model.class=brittle:Net model.args.fault=kill,none")
    killed, finished = rows()
    assert [row["status"] for row in rows()] == ["failed", "finished"] and ended.status == 1
    assert "ended by signal 9" in killed["error"] and killed["error"] in ended.err
    assert finished["epochs"] == "2" and "epoch 2/2" in Path("out", finished["folder"], "output.log").read_text()
    assert "warning: model.layers, model.hidden have no effect" in ended.err


def test_a_warning_of_several_runs_is_shown_once(command):
    ended = command(f"{SWEEP} train.seed=0,1 --launcher {script('echo warning: the same; echo warning: about $1')}")
    assert (ended.err.count("warning: the same"), ended.err.count("warning: about")) == (1, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("exit 0", "the launcher returned before the run had finished"),
        ("echo queued; echo 'no such partition' >&2; exit 3", "exit status 3: no such partition"),
        ("echo 'error: The disk is full.'; printf 'Traceback (\\n  x\\nChildFailedError\\n'; exit 1", "1: The disk"),
        ("printf 'error: rank 1 failed:\\nTraceback (\\n  x\\nKeyError: 5\\nmore\\n'; exit 1", "1: KeyError: 5"),
    ],
)
def test_a_failure_is_explained_by_the_last_attempt(command, text, cause):
    command(f"{SWEEP} --launcher {script('echo error: An earlier cause.; exit 2')}")
    ended = command(f"{SWEEP} --launcher {script(text)}")
    assert ended.status == 1 and cause in rows()[0]["error"]


@pytest.mark.slow
def test_ctrl_c_saves_the_run_and_two_ranks_resume_it(command, monkeypatch):
    line = f"{SWEEP} train.epochs=60 parallel.strategy=gp-ag"
    with forked("-m", *f"{line} train.seed=0,1".split(), out=Path("printed"), err=Path("printed")) as [sweep]:
        wait_for(lambda: any(Path("out").glob("*/metrics.jsonl")))
        os.kill(sweep.pid, signal.SIGINT)
        assert exit_code(sweep) == 130
    assert [row["status"] for row in rows()] == ["unfinished", "unfinished"]
    assert "the same command resumes" in Path("printed").read_text()
    [folder] = Path("out").glob("run-*")
    saved = len((folder / "metrics.jsonl").read_text().splitlines())

    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    assert command(f"{line} --ranks 2").status == 0
    assert [(row["status"], row["ranks"], row["epochs"]) for row in rows()] == [("finished", "2", "60")]
    assert f"resuming after epoch {saved}" in (folder / "output.log").read_text()


@pytest.mark.slow
def test_a_run_stops_when_its_sweep_is_killed(command):
    launcher = script("trap 'touch stopped; exit' TERM; touch started; for _ in $(seq 600); do sleep 0.1; done")
    with forked("-m", *SWEEP.split(), "--launcher", launcher, out=Path("printed"), err=Path("printed")) as [sweep]:
        wait_for(Path("started").exists)
        sweep.kill()
        wait_for(Path("stopped").exists)


def test_a_run_that_another_sweep_holds_is_left_to_it(command):
    line = f"{SWEEP} train.seed=0,1 --launcher"
    command(f"{line} false")
    held, free = (Path("out", row["folder"]) for row in rows())
    (held / "failure.txt").unlink()
    with locked(held / ".sweep.lock", ""):
        command(f"{line} {script('echo $1 >> launched')}")
    assert Path("launched").read_text().split() == [str(free.absolute() / "config.yaml")]
    assert [row["status"] for row in rows()] == ["unfinished", "failed"]


def test_values_stay_text_in_a_spreadsheet_and_in_latex(command):
    command(rf"{SWEEP} model.class=a:B model.args.x_y=[1],=1+1,-2,*50%_a&\b,'a---b' --launcher false")
    assert [row["model.args.x_y"] for row in rows()] == ["[1]", "'=1+1'", "-2", r"*50%_a&\b", "'a---b'"]
    latex = Path("out/results.tex").read_text()
    assert all(text in latex for text in (r"x\_y &", "\n{[}1] &", r"{*}50\%\_a\&\textbackslash{}b &", "a-{}-{}-b"))


def test_a_file_of_the_users_is_never_replaced(command):
    Path("out").mkdir()
    Path("out/results.csv").write_text(edges := "source,target\n1,2\n2,3\n")
    assert "which no sweep wrote" in command(SWEEP).err
    assert "which is an input" in command("gtscale sweep data.edges=out/results.csv --out out").err
    assert Path("out/results.csv").read_text() == edges


def test_a_sweep_starts_afresh_once_its_runs_are_removed(command):
    command(f"{SWEEP} --launcher false")
    shutil.rmtree(Path("out", rows()[0]["folder"]))
    assert "run 1/1" in command(f"{SWEEP} --launcher false").out


def test_a_missing_launcher_or_an_unwritable_folder_is_one_message(command):
    ended = command(f"{SWEEP} --launcher ./absent")
    assert ended.status == 2 and "Cannot start ./absent" in ended.err
    ended = command(f"{SWEEP} --out cpu.json")
    assert ended.status == 2 and "Choose another --out" in ended.err
