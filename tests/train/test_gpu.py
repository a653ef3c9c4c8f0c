"""Every kind of job trains and predicts on a GPU as it does on the CPU, through the commands."""

import json
from pathlib import Path

import pandas as pd
import pytest
import yaml

from tests.kernels.cuda.conftest import needs_gpu
from tests.train.tasks import link_graphs
from tests.typed_graphs import write_job as typed_job

pytestmark = needs_gpu

GPU = "cuda"
EPOCHS = 16  # enough for a step to be captured as a CUDA graph, and replayed


def generated_job(folder):
    synthetic = {"nodes": 300, "degree": 8, "skew": 0.5}
    job = {"data": {"name": "synthetic", "synthetic": synthetic}, "model": {"hidden": 32, "heads": 4, "layers": 2}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))


def text_job(folder):
    """Hashed words are stored sparsely, and every fifth node has no label."""
    ids = range(100)
    words, labels = [f"topic{k % 3} word{k % 17}" for k in ids], [f"c{k % 3}" if k % 5 else "" for k in ids]
    nodes = link_graphs.write_table(folder / "n.csv", id=ids, words=words, label=labels)
    edges = link_graphs.write_table(folder / "e.csv", source=ids, target=[(7 * k + 3) % 100 for k in ids])
    data = {"nodes": {"path": nodes, "text": ["words"], "label": "label"}, "edges": edges, "undirected": True}
    (folder / "job.yaml").write_text(yaml.safe_dump({"data": data, "model": {"hidden": 32, "heads": 4, "layers": 2}}))


NODE_JOBS = [
    *((generated_job, f"model.conv={conv}") for conv in ("gat", "gatv2", "agnn", "gcn", "sage", "gin")),
    (generated_job, "model.kernel=unfused model.block=plain data.task=binary train.class_weight=balanced"),
    (generated_job, "data.synthetic.edge_features=3 model.attention_dropout=0.1 train.edge_dropout=0.1"),
    (generated_job, "model.global_attention=linear model.norm=batch data.task=regression"),
    (generated_job, "model.global_attention=tokens data.task=multilabel"),
    (generated_job, "model.label_input=0.5 model.node_embedding=4 train.metric=macro_f1"),
    (generated_job, "parallel.recompute=true parallel.features=host parallel.feature_cache_gb=0.000005"),
    (generated_job, "train.clusters=3 train.whole_graph_epochs=2"),
    (generated_job, "train.edge_dropout=0.2 train.edge_priority=true"),
    (generated_job, "model.class=examples.pyg_one_device:Net"),
    (text_job, "train.trace=true"),
    (typed_job, "model.conv=hgt"),
    (typed_job, "model.conv=sehgnn"),
]
LINK_JOBS = [(link_graphs.plain_job, "model.decoder=dot"), (link_graphs.typed_job, "model.conv=hgt")]
NOT_CAPTURED = "features=host", "train.clusters", "train.edge_priority", "model.class", "train.trace"


@pytest.fixture
def succeed(command):
    def run(line):
        ended = command(line)
        assert ended.status == 0, ended.err
        assert "the planner" not in ended.err and "captur" not in ended.err, ended.err  # Both only warn of a failure.
        return ended

    return run


def train(succeed, device, overrides=""):
    """Train job.yaml into a folder that is named for the device, and return the losses."""
    succeed(f"gtscale train job.yaml train.epochs={EPOCHS} train.device={device} output={device} {overrides}")
    assert json.loads(Path(device, "summary.json").read_text())["backend"] == device
    return [json.loads(line)["loss"] for line in Path(device, "metrics.jsonl").read_text().splitlines()]


def assert_same_table_on_both_devices(succeed, line):
    for device in ("cpu", GPU):
        succeed(f"{line} train.device={device} --out {device}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(f"{GPU}.csv"), pd.read_csv("cpu.csv"), atol=1e-4)


@pytest.mark.parametrize(("write_job", "overrides"), NODE_JOBS + LINK_JOBS)
def test_losses_and_predictions_are_those_of_the_cpu(succeed, tmp_path, write_job, overrides):
    write_job(tmp_path)
    expected = train(succeed, "cpu", f"{overrides} parallel.cluster=cpu.json")
    assert train(succeed, GPU, overrides) == pytest.approx(expected, abs=1e-4)
    is_link = (write_job, overrides) in LINK_JOBS
    is_captured = json.loads(Path(GPU, "summary.json").read_text())["cuda_graph"]
    assert is_captured != (is_link or any(word in overrides for word in NOT_CAPTURED))
    options = "--top-k 3" if is_link else "--embeddings"
    assert_same_table_on_both_devices(succeed, f"gtscale predict {GPU} {options}")


def test_the_suggestions_are_those_of_the_cpu(succeed, tmp_path):
    text_job(tmp_path)
    train(succeed, GPU)
    assert_same_table_on_both_devices(succeed, f"gtscale suggest {GPU} --budget 5")


def test_a_trial_times_the_gpu(succeed):
    plan = json.loads(succeed("agp plan --nodes 100K --edges 2M --cluster h100-nvlink --trial --json").out)
    assert plan["trial"]["plans"] > 1 and plan["best"]["step_seconds"] > 0
