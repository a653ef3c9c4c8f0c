"""The trainer and the executors off the CPU: no tensor on the wrong device, and no waiting inside a step."""

from pathlib import Path

import pytest
import torch

from gtscale import data
from gtscale.errors import UserError
from gtscale.runtime.collectives import Collectives, connect
from gtscale.runtime.job import Job, agreed_backend, choose_device
from gtscale.train.trainer import Trainer, build_model
from tests.ranks import launch_forked, run_ranks
from tests.train.jobs import config_of, on_trainers
from tests.train.pretend_device import DEVICE, HOST, pretend_device

pytestmark = [pytest.mark.filterwarnings("ignore:.*to a meta parameter"), pytest.mark.usefixtures("accept_meta")]

EDGE_FEATURES = "data.synthetic.edge_features=3 model.attention_dropout=0.1 train.edge_dropout=0.1"
CASES = [
    (1, "parallel.strategy=single"),
    (3, "parallel.strategy=gp-ag"),
    (3, "parallel.strategy=gp-a2a data.task=multilabel"),
    (2, f"parallel.strategy=gp-ag model.kernel=unfused {EDGE_FEATURES}"),
    (2, f"parallel.strategy=gp-halo parallel.partition=metis parallel.send_inputs=true {EDGE_FEATURES}"),
    (4, f"parallel.strategy=gp-2d model.conv=gat parallel.wire=bf16 {EDGE_FEATURES}"),
    (2, "parallel.strategy=gp-halo model.conv=gcn data.task=regression"),
    (2, "parallel.strategy=gp-a2a model.conv=sage data.task=binary"),
    (2, "parallel.strategy=gp-ag model.conv=agnn parallel.recompute=true"),
]


def two_steps(config, devices):
    """For each rank: the second step's loss, what waited in it, and the scores."""
    dataset = data.load(config.data)
    weights = build_model(config, dataset).state_dict()

    def rank_main(group):
        with pretend_device() as waits:
            device = devices[group.rank()]
            trainer = Trainer(config, dataset, Job(connect(group, device), device))
            assert type(trainer.job.collectives) is Collectives
            trainer.model.load_state_dict(weights)
            trainer.step(1)  # It builds what the kernels keep for a graph.
            waits.clear()
            step = trainer.step(2)
            waited = list(waits)
            assert step.loss.device == device
            return step.loss.item(), waited, trainer.evaluate()

    return run_ranks(len(devices), rank_main)


def on_the_cpu(config, ranks):
    def two(trainer):
        return [trainer.step(epoch).loss.item() for epoch in (1, 2)][1], trainer.evaluate()

    return on_trainers(config, ranks, two)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "overrides"), CASES)
def test_a_step_stays_on_the_device_and_never_waits_for_it(ranks, overrides):
    config = config_of(*overrides.split())
    loss, scores = on_the_cpu(config, ranks)
    for found in two_steps(config, [DEVICE] * ranks):
        assert found == (pytest.approx(loss, abs=1e-4), [], pytest.approx(scores, abs=1e-3))


def test_cpu_and_device_ranks_in_one_job_with_features_on_the_host():
    overrides = "parallel.strategy=gp-ag parallel.cpu_ranks=1 parallel.features=host parallel.feature_cache_gb=0.000005"
    loss, _ = on_the_cpu(config_of(), 1)
    on_device, on_host = two_steps(config_of(*overrides.split()), [DEVICE, HOST])
    assert on_device[0] == on_host[0] == pytest.approx(loss, abs=1e-5)
    assert on_device[1] == ["aten._to_copy.default"] * 2  # The rows beyond the cache, forward and backward.


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("task", "classes"), [("multiclass", 4), ("binary", 2), ("multilabel", 2), ("multilabel", 112), ("regression", 3)]
)
def test_an_evaluation_waits_for_the_device_for_each_split_and_for_the_finite_check(ranks, task, classes):
    overrides = f"data.task={task}", f"data.synthetic.classes={classes}", "model.layers=1", "parallel.strategy=gp-ag"
    config = config_of(*overrides)
    dataset = data.load(config.data)
    assert task != "multilabel" or dataset.labels.shape[1] == classes

    def rank_main(group):
        with pretend_device() as waits:
            trainer = Trainer(config, dataset, Job(connect(group, DEVICE), DEVICE))
            trainer.evaluate()  # It builds what the kernels keep for a graph.
            waits.clear()
            assert None not in trainer.evaluate().values()
            return len(waits)

    assert run_ranks(ranks, rank_main) == [3] * ranks


def test_the_pretend_device_catches_both_faults():
    with pretend_device() as waits:
        x = torch.ones(3, device=DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(3)
        assert x[x > 0].sum().item() == 3
    assert waits == ["aten.index.Tensor", "aten._local_scalar_dense.default"]


@pytest.mark.parametrize(
    ("gpus", "local_rank", "overrides", "device", "backend"),
    [
        (4, 2, "train.device=auto", "cuda:2", "nccl"),
        (4, 2, "train.device=cpu", "cpu", "gloo"),
        (0, 2, "train.device=auto", "cpu", "gloo"),
        (2, 3, "train.device=cuda", "cuda:1", "gloo"),
        (3, 2, "parallel.cpu_ranks=1", "cuda:2", "gloo"),
        (3, 3, "parallel.cpu_ranks=1", "cpu", "gloo"),
    ],
)
def test_the_device_follows_local_rank(monkeypatch, gpus, local_rank, overrides, device, backend):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert choose_device(config_of(overrides)) == (torch.device(device), backend)


@pytest.mark.parametrize(("gpus", "message"), [(0, "sees no GPU"), (1, "driver is too old")])
def test_a_gpu_that_is_not_there_or_cannot_start(monkeypatch, gpus, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        choose_device(config_of("train.device=cuda"))


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"TORCH_NCCL_HIGH_PRIORITY": "0"}, "0")])
def test_nccl_gets_a_high_priority_stream_unless_the_user_says_otherwise(tmp_path, monkeypatch, given, expected):
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    assert '"TORCH_NCCL_HIGH_PRIORITY"' in header.read_text()  # torch still knows the variable by this name.
    monkeypatch.delenv("TORCH_NCCL_HIGH_PRIORITY", raising=False)
    (tmp_path / "rank.py").write_text(
        "import os\n"
        "from gtscale.config import load_config\n"
        "from gtscale.runtime.job import join\n"
        "with join(load_config(None, ['data.name=synthetic', 'train.device=cpu'])):\n"
        "    print(os.environ['TORCH_NCCL_HIGH_PRIORITY'], end='', flush=True)\n"
    )
    assert launch_forked(tmp_path / "rank.py", ranks=2, env=given).stdout == expected * 2


@pytest.mark.parametrize(("own", "agreed"), [(["nccl", "nccl"], "nccl"), (["nccl", "gloo"], "gloo")])
def test_hosts_agree_on_one_backend(own, agreed):
    store = torch.distributed.HashStore()
    assert run_ranks(2, lambda group: agreed_backend(store, group.rank(), 2, own[group.rank()])) == [agreed] * 2
