"""The GPU validation tells the truth about what ran."""

import json
import sys
import tarfile
import time
import tomllib

import psutil
import pytest

from experiments import gpu_validate
from experiments.support.gpu_validation.pytest_plugin import _Recorder
from experiments.support.gpu_validation.runner import OUT, Step, run_together
from experiments.support.gpu_validation.stages import STAGES, Slot, _pytest
from experiments.support.gpu_validation.targets import TARGETS, WHOLE_STEP, judge_targets
from experiments.support.harness import read_csv
from tests.conftest import ROOT
from tests.experiments.targets import assert_holds_the_targets
from tests.ranks import launch_forked

SLEEP = "import time; time.sleep(60)"
TABLE = (
    "import pathlib, sys; from experiments.support.case_table import CaseTable; "
    "table = CaseTable(pathlib.Path(sys.argv[1], 'cases.csv'), ['one', 'two']); table.run('one', dict); "
)


def python(name, code, **fields):
    return Step(name, [sys.executable, "-c", code, OUT], **fields)


def with_table(code):
    return python("second", TABLE + code, table="cases.csv")


def archived(path, name):
    with tarfile.open(path) as archive:
        return archive.extractfile(name).read().decode()


@pytest.fixture
def validate(tmp_path, monkeypatch):
    """Run the command with these steps as stage a. It returns the exit status and the summary in the archive."""

    def start(*steps, options=""):
        monkeypatch.setitem(STAGES, "a", lambda *_: [Slot(1, [step]) for step in steps])
        status = gpu_validate.main(["--rehearse", "--stages=a", f"--out={tmp_path}", *options.split()])
        return status, json.loads(archived(tmp_path / "gpu_validate-a.tar.gz", "a/summary.json"))

    return start


@pytest.mark.parametrize(
    ("step", "result", "stage", "status"),
    [
        (with_table("sys.exit(table.run_all(lambda case: {}))"), "passed", "passed", 0),
        (with_table("sys.exit(3)"), "INCOMPLETE", "INCOMPLETE", 3),
        (with_table("pass"), "INCOMPLETE", "INCOMPLETE", 3),
        (with_table("table.run('two', lambda: 1 / 0)"), "FAILED", "FAILED", 1),
        (with_table("table.run('two', dict); sys.exit(1)"), "FAILED", "FAILED", 1),  # as a sanitizer ends
        (python("second", "pass", table="never written.csv"), "NOT RUN", "INCOMPLETE", 3),
        (python("second", "pass", missing="no such tool"), "NOT RUN", "INCOMPLETE", 3),
        (Step("second", ["./no such program"]), "FAILED", "FAILED", 1),
    ],
)
def test_a_stage_passes_only_if_everything_ran_and_passed(validate, capsys, step, result, stage, status):
    found, summary = validate(python("first", "pass"), step)
    assert (found, summary["result"]) == (status, stage)
    assert [outcome["result"] for outcome in summary["steps"]] == ["passed", result]
    assert f"says nothing about a GPU): {stage} after" in capsys.readouterr().out


@pytest.mark.slow
def test_a_step_that_hangs_is_killed_with_its_children_and_leaves_the_others_their_time(validate, tmp_path):
    child = f"subprocess.Popen([sys.executable, '-c', {SLEEP!r}], start_new_session=True)"
    hanging = with_table(f"import subprocess; print({child}.pid); {SLEEP}")
    status, summary = validate(hanging, python("third", "pass"), options="--minutes 0.075")
    assert status == 1 and [outcome["result"] for outcome in summary["steps"]] == ["TIMED OUT", "passed"]
    assert [case["result"] for case in summary["steps"][0]["cases"]] == ["passed", "NOT RUN"]
    pid = int(archived(tmp_path / "gpu_validate-a.tar.gz", "a/second.log"))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_step_may_overrun_its_share_and_the_last_gets_all_that_is_left():
    assert gpu_validate.time_for(0.2, 0.8, seconds_left=300) == pytest.approx(100)
    assert gpu_validate.time_for(0.2, 0, seconds_left=300) == pytest.approx(300)


def test_the_archive_is_true_while_the_stage_still_runs(validate, tmp_path):
    copy = f"import shutil; shutil.copy('{tmp_path}/gpu_validate-a.tar.gz', '{tmp_path}/early.tar.gz')"
    assert validate(python("first", "print('measured')"), python("second", copy))[0] == 0
    early = json.loads(archived(tmp_path / "early.tar.gz", "a/summary.json"))
    assert early["result"] == "INCOMPLETE"
    assert [outcome["result"] for outcome in early["steps"]] == ["passed", "NOT RUN"]
    assert archived(tmp_path / "early.tar.gz", "a/first.log") == "measured\n"


def test_an_earlier_runs_results_do_not_count(validate):
    assert validate(with_table("table.run('two', dict)"))[0] == 0
    assert validate(python("second", "pass", table="cases.csv"))[0] == 3


def test_a_skipped_test_is_not_run(tmp_path):
    tests = tmp_path / "test_some.py"
    tests.write_text("import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('needs 2 GPUs')\n")
    (outcome,) = run_together([_pytest("tests", [str(tests)])], time.monotonic() + 300, tmp_path)
    assert outcome["result"] == "INCOMPLETE"
    assert [(case["result"], case["note"]) for case in outcome["cases"]] == [
        ("passed", ""),
        ("NOT RUN", "needs 2 GPUs"),
    ]


def test_a_crash_of_pytest_itself_is_a_failure(tmp_path):
    with pytest.raises(ZeroDivisionError) as crash:
        _ = 1 / 0
    _Recorder(tmp_path / "tests.csv").pytest_internalerror(crash)
    assert [case["result"] for case in read_csv(tmp_path / "tests.csv")] == ["FAILED"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rehearse --minutes 0", "--minutes must be above 0"),
        ("--rehearse --stages a --only sweep", "'sweep' names none of the steps"),
        ("", "no GPU is visible"),
    ],
)
def test_mistakes_on_the_command_line(tmp_path, options, message):
    command = ["-m", "experiments.gpu_validate", *options.split(), "--out", tmp_path]
    done = launch_forked(*command, cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
def test_the_command_runs_the_chosen_step_and_reports_the_others_as_not_run(tmp_path):
    options = f"--rehearse --stages a --only whole --minutes 5 --out {tmp_path}/out --archives {tmp_path}/sent"
    done = launch_forked("-m", "experiments.gpu_validate", *options.split(), cwd=ROOT)
    assert done.returncode == 3, done.stdout + done.stderr
    assert "Speed targets: 3 NOT MEASURED" in done.stdout
    rows = read_csv(tmp_path / "out" / "gpu_validate.csv")
    assert {row["step"]: row["result"] for row in rows if row["result"] != "NOT RUN"} == {WHOLE_STEP: "passed"}
    (archive,) = (tmp_path / "sent").iterdir()
    assert "gtscale::attention" in archived(archive, "a/whole-step/gpu_step-products-ordered-bf16.csv")
    assert_holds_the_targets(WHOLE_STEP, read_csv(tmp_path / "out/gpu_validate/a/whole-step/gpu_step.csv"))


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "met"),
        ({"ms": "150.1"}, "MISSED"),
        ({"device": "NVIDIA H200"}, "NOT JUDGED: no H100"),
        ({"scale": "0.5"}, "NOT MEASURED"),
        ({"result": "FAILED"}, "NOT MEASURED"),
    ],
)
def test_a_target_is_judged_only_at_full_size_on_an_h100(change, verdict):
    case = {"case": TARGETS[-1].case, "result": "passed", "ms": "149.9", "scale": "1.0", "device": "NVIDIA H100 PCIe"}
    (row,) = judge_targets([{"step": WHOLE_STEP, "cases": [case | change]}])
    assert row["verdict"] == verdict


def test_the_wheels_cover_every_dependency_that_the_host_is_not_asked_for():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    left = set(needed) - set((ROOT / "requirements-offline.txt").read_text().splitlines())
    on_the_host = {"torch", "numpy", "scipy", "pandas", "pyarrow", "matplotlib", "scikit-learn"}
    only_for_other_tests = {"ogb"}
    assert {line.partition(">")[0] for line in left} == on_the_host | only_for_other_tests
