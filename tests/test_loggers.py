"""The loggers copy a run to a local MLflow store and to offline W&B files. conftest.py keeps both off the network."""

import json
import struct
import sys
from pathlib import Path

import pytest

import gtscale
from gtscale.loggers import MLflowLogger
from tests.commands import QUICK, TINY

JOB = f"{TINY} {QUICK} model.layers=1 model.hidden=8 train.eval_every=2 output=run"


@pytest.fixture
def store(command, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("store").absolute().as_uri())
    return mlflow.MlflowClient()


def logged_runs(store, experiment="gtscale"):
    return store.search_runs([store.get_experiment_by_name(experiment).experiment_id])


def curve(store, logged, name):
    return sorted((point.step, point.value) for point in store.get_metric_history(logged.info.run_id, name))


def own_curve(name):
    records = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return [(record["epoch"], record[name]) for record in records if name in record]


def wandb_records(path):
    """Read an offline run: a header, and then protocol buffers in the blocks of a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, message = path.read_bytes(), 7, b""
    while at < len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        message, at = message + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole message, or its last piece
            yield Record.FromString(message)
            message = b""
        if (left := -at % 2**15) < 7:
            at += left


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class CrashAt:
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch(self, run, record):
        if record["epoch"] == self.epoch:
            raise ZeroDivisionError


@pytest.mark.slow
def test_mlflow_gets_the_whole_of_a_run_that_began_without_it_and_resumed(command, store):
    for more in ("", "train.mlflow=true train.epochs=3", "train.mlflow=true train.epochs=4"):
        assert command(f"gtscale train {JOB} data.mirror=http://ann:secret@localhost {more}").status == 0
    [logged], summary = logged_runs(store), json.loads(Path("run/summary.json").read_text())
    assert (logged.info.run_name, logged.info.status) == ("run", "FINISHED")
    assert len(own_curve("loss")) == 4
    assert all(curve(store, logged, name) == own_curve(name) for name in ("loss", "val", "test", "step_seconds"))
    assert logged.data.metrics["best/test"] == logged.data.metrics["best/test_accuracy"] == summary["test"]
    assert logged.data.params["model.hidden"] == "8" and "secret" not in str(logged.data.params)
    assert (logged.data.params["train.epochs"], logged.data.tags["train.epochs"]) == ("3", "4")


@pytest.mark.slow
def test_mlflow_holds_each_epoch_once_after_a_crash(store):
    job = [None, *JOB.split(), "train.epochs=5", "train.checkpoint_every=2", "train.mlflow=true"]
    with pytest.raises(ZeroDivisionError):
        gtscale.fit(*job, callbacks=[MLflowLogger("churn"), CrashAt(3)])
    assert [logged.info.status for logged in logged_runs(store, "churn")] == ["FAILED"]

    gtscale.fit(*job, callbacks=[MLflowLogger("churn")])
    [logged] = logged_runs(store, "churn")
    assert logged.info.status == "FINISHED" and curve(store, logged, "loss") == own_curve("loss")
    assert store.get_experiment_by_name("gtscale") is None  # The key added no second logger.


@pytest.mark.slow
def test_a_run_that_loses_its_mlflow_run_goes_on_and_later_gets_another(store):
    class Deleting:
        def on_start(self, run):
            store.delete_run(logged_runs(store)[0].info.run_id)

    with pytest.warns(UserWarning, match="logging to mlflow failed"):
        assert gtscale.fit(None, *JOB.split(), callbacks=[MLflowLogger(), Deleting()]).summary["epochs"] == 2
    gtscale.fit(None, *JOB.split(), "train.epochs=3", callbacks=[MLflowLogger()])
    [logged] = logged_runs(store)
    assert curve(store, logged, "loss") == own_curve("loss")


@pytest.mark.slow
def test_mlflow_takes_any_class_name_and_a_long_list_of_columns(store):
    from pandas import DataFrame

    classes, columns = ["<=5", ">=5", "a//b"], [f"{'column' * 10}_{number}" for number in range(100)]
    nodes = DataFrame({"id": range(30), "label": classes * 10} | dict.fromkeys(columns, range(30)))
    data = {"nodes": nodes, "edges": DataFrame({"source": range(29), "target": range(1, 30)})}
    weights = dict(zip(classes, (1.0, 2.0, 3.0), strict=True))
    job = {"data": {"nodes": {"id": "id", "label": "label", "features": columns}}, "train": {"class_weight": weights}}
    for epochs in (1, 2):
        gtscale.fit(job, *QUICK.split(), f"train.epochs={epochs}", data=data, callbacks=[MLflowLogger()])
    [logged] = logged_runs(store)
    assert logged.data.params["train.class_weight"] == str(weights)
    assert [key for key in logged.data.tags if not key.startswith("mlflow.")] == ["train.epochs"]


def test_a_store_that_cannot_be_written_stops_the_job_with_a_message(command, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("cpu.json/store").absolute().as_uri())
    ended = command(f"gtscale train {JOB} train.mlflow=true")
    assert ended.status == 2 and "Set MLFLOW_TRACKING_URI" in ended.err and "epoch 1" not in ended.out


@pytest.mark.parametrize("library", ["mlflow", "wandb"])
def test_a_missing_library_is_named(command, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    ended = command(f"gtscale train {JOB} train.{library}=true")
    assert ended.status == 2 and f"pip install {library}" in ended.err


@pytest.mark.slow
def test_a_resumed_run_continues_its_wandb_run(command):
    wandb = pytest.importorskip("wandb")
    for epochs in (2, 4):
        assert command(f"gtscale train {JOB} train.wandb=true train.epochs={epochs}").status == 0
    wandb.teardown()

    records = [record for path in sorted(Path("run/wandb").glob("offline-*/*.wandb")) for record in wandb_records(path)]
    kinds = ("run", "config", "history", "summary", "exit")
    starts, configs, history, summaries, ends = ([getattr(x, k) for x in records if x.HasField(k)] for k in kinds)
    logged_id = json.loads(Path("run/loggers.json").read_text())["ids"]["wandb"]
    assert {(start.run_id, start.project, start.display_name) for start in starts} == {(logged_id, "gtscale", "run")}
    rows = [values(row.item) for row in history]
    assert [(row["_step"], row["loss"]) for row in rows] == own_curve("loss") and len(rows) == 4
    assert values(item for config in configs for item in config.update)["train.epochs"] == 4
    best = values(item for summary in summaries for item in summary.update)
    assert best["best/val"] == json.loads(Path("run/summary.json").read_text())["val"]
    assert [end.exit_code for end in ends] == [0, 0]
