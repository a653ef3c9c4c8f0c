"""Replaying a step as a CUDA graph: when it is chosen, and that it changes no bit. Real graphs need a GPU."""

import json
from contextlib import contextmanager

import pytest
import torch

from gtscale import data
from gtscale.errors import UserError
from gtscale.kernels.cuda import CudaBackend, Tuning, selfcheck
from gtscale.kernels.cuda.variant import ENTRIES
from gtscale.kernels.dispatch import backend_for, use_backend
from gtscale.kernels.reference import ReferenceBackend
from gtscale.runtime.collectives import Collectives
from gtscale.runtime.job import Job
from gtscale.train.console import Console
from gtscale.train.cuda_graph import CaptureError
from gtscale.train.launch_monitor import WINDOW, LaunchMonitor
from gtscale.train.run import train
from gtscale.train.timing import StepCosts, timed
from gtscale.train.trainer import Trainer
from tests.kernels.cuda.conftest import needs_gpu
from tests.kernels.cuda.emulator import EmulatedDriver
from tests.parallel.test_transfers import Operations
from tests.train import pretend_graph
from tests.train.jobs import config_of
from tests.train.pretend_device import DEVICE, HOST, READS_VALUES, pretend_device

pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")

GPU = torch.device("cuda", 0)
EVERY_MASK = "data.synthetic.edge_features=3 model.attention_dropout=0.1 train.edge_dropout=0.1"
SCHEDULE = "train.warmup=1 train.epochs=3 train.schedule=cosine train.clip=0.1"


@pytest.fixture
def pretended(request, monkeypatch):
    """A context in which the pretend device has graphs, and the CPU's kernels as its own."""
    request.getfixturevalue("accept_meta")

    @contextmanager
    def context(**options):
        with pretend_device() as waits, use_backend(backend_for(HOST, torch.float32)):
            pretend_graph.install(monkeypatch, waits, **options)
            yield waits

    return context


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "cuda":
        yield GPU
    else:
        with request.getfixturevalue("pretended")():
            yield DEVICE


def trainer_on(device, overrides=""):
    config = config_of(*overrides.split())
    return Trainer(config, data.load(config.data), Job(Collectives(), device))


def history(trainer, epochs):
    """Each step's numbers, read only after all the steps, with an evaluation after each."""
    steps = [(trainer.step(epoch), trainer.evaluate()) for epoch in epochs]
    return [([x.item() for x in step], scores) for step, scores in steps]


@pytest.mark.parametrize(
    "overrides",
    [
        SCHEDULE,
        f"{EVERY_MASK} data.task=multilabel",
        "data.task=binary train.class_weight=balanced train.threshold=f1 train.metric=f1",
        f"{EVERY_MASK} model.conv=gat model.kernel=unfused",
        "model.conv=gcn model.block=plain train.edge_dropout=0.1 data.task=regression",
        "parallel.recompute=true parallel.partition=locality train.precision=bf16",
        "model.norm=batch model.label_input=0.5 model.node_embedding=3 model.global_attention=tokens model.conv=gatv2",
    ],
)
def test_replays_are_the_eager_steps_bit_for_bit(device, overrides):
    eager, captured = trainer_on(device, overrides), trainer_on(device, overrides)
    expected, found = history(eager, [1, 2, 3]), history(captured, [1])
    captured.capture()
    assert found + history(captured, [2, 3]) == expected
    assert all(map(torch.equal, captured.tensors().values(), eager.tensors().values()))


@pytest.mark.parametrize("rate", ["model.dropout", "model.attention_dropout", "train.edge_dropout"])
def test_each_replay_draws_the_masks_of_its_epoch(device, rate):
    trainer = trainer_on(device, f"model.dropout=0 {rate}=0.3 train.lr=1e-30")  # The weights stay as they are.
    trainer.step(1)
    trainer.capture()
    second, third, second_again = (trainer.step(epoch).loss.item() for epoch in (2, 3, 2))
    assert second == second_again != third


def test_a_replay_runs_no_python_of_the_model_and_never_waits(pretended):
    with pretended() as waits:
        trainer, calls = trainer_on(DEVICE), []
        trainer.step(1)
        trainer.capture()
        trainer.model.register_forward_pre_hook(lambda *_: calls.append("forward"))
        waits.clear()
        trainer.step(2)
        assert calls == waits == []


def test_a_replay_that_differs_from_the_step_is_refused(device):
    trainer, factors = trainer_on(device), iter(range(1, 9))
    trainer.model.register_forward_hook(lambda _, __, outputs: outputs * next(factors))
    trainer.step(1)
    with pytest.raises(CaptureError, match="other gradients"):
        trainer.capture()
    assert not trainer.is_captured


def observe(monitor, seconds, launching, epochs_left=100):
    """One window of steps. The first is slow and bound by the host, as when kernels compile."""
    for whole, on_host in [(9.0, 9.0), *[(seconds, launching)] * WINDOW]:
        monitor.observe(StepCosts([whole], [0], [0], [0], [], on_host), epochs_left)


def monitored(overrides=""):
    trainer = trainer_on(DEVICE, f"model.layers=1 {overrides}")
    trainer.step(1)
    return trainer, LaunchMonitor(trainer, Console(True))


def test_a_step_that_keeps_the_gpu_busy_is_left_alone(pretended, capsys):
    with pretended():
        trainer, monitor = monitored()
        observe(monitor, 0.010, 0.0079)
        observe(monitor, 0.010, 0.010)  # It has decided.
    assert not trainer.is_captured and capsys.readouterr().out == ""


@pytest.mark.parametrize(("replayed", "kept"), [(0.002, True), (0.0097, False)])
def test_a_step_bound_by_launches_is_captured_and_kept_if_faster(pretended, capsys, replayed, kept):
    with pretended():
        trainer, monitor = monitored()
        observe(monitor, 0.010, 0.0081)
        assert trainer.is_captured and "so the step is captured as a CUDA graph" in capsys.readouterr().out
        observe(monitor, replayed, 0.0001)
        observe(monitor, 0.010, 0.010)
        assert history(trainer, [2]) == history(monitored()[0], [2])
    (line,) = capsys.readouterr().out.splitlines()
    assert trainer.is_captured == kept == ("dropped" not in line)


@pytest.mark.parametrize(
    ("reason", "overrides"),
    [
        ("GTSCALE_CUDA_GRAPH is 0", ""),
        ("several ranks", ""),
        ("a model of your own", ""),
        ("a loss of your own", ""),
        ("epochs are left", ""),
        ("train.trace", "train.trace=true"),
        ("features come from the host", "parallel.features=host parallel.feature_cache_gb=0"),
        ("reference backend", ""),
        ("no room", ""),
    ],
)
def test_a_step_that_must_not_be_captured_says_why(pretended, monkeypatch, capsys, reason, overrides):
    monkeypatch.setenv("GTSCALE_CUDA_GRAPH", "0" if "GTSCALE" in reason else "auto")
    with pretended(free_bytes=1 if reason == "no room" else 2**30):
        trainer, monitor = monitored(overrides)
        if reason == "several ranks":
            trainer.job.collectives.size = 2
        if reason == "a model of your own":
            trainer.model = torch.nn.Sequential(trainer.model)
        if reason == "a loss of your own":
            trainer.task.user_loss = torch.nn.CrossEntropyLoss(reduction="none")
        with use_backend(ReferenceBackend() if "backend" in reason else backend_for(HOST, torch.float32)):
            observe(monitor, 0.010, 0.010, 9 if "epochs" in reason else 10)
    assert not trainer.is_captured and reason in capsys.readouterr().out


def test_a_failed_capture_warns_and_training_goes_on(pretended, capsys):
    with pretended():
        (trainer, monitor), (untouched, _) = monitored(), monitored()
        trainer.model.register_forward_hook(lambda _, __, outputs: outputs + 0 * outputs.sum().item())
        observe(monitor, 0.010, 0.010)
        assert history(trainer, [2, 3]) == history(untouched, [2, 3])
    assert "capturing it as a CUDA graph failed" in capsys.readouterr().err and not trainer.is_captured


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv("GTSCALE_CUDA_GRAPH", "off")
    with pytest.raises(UserError, match="GTSCALE_CUDA_GRAPH must be 'auto' or '0', not 'off'"):
        LaunchMonitor(trainer_on(HOST), Console(True))


def test_a_run_is_the_same_with_and_without_a_graph(device, tmp_path, monkeypatch, capsys):
    """A graph of 200 nodes is bound by launches on any device."""
    monkeypatch.setattr("gtscale.train.launch_monitor.MIN_GAIN", -torch.inf)  # The clock must not decide.
    settings = "model.layers=1", "parallel.cluster=a100-nvlink"

    def run(switch):
        monkeypatch.setenv("GTSCALE_CUDA_GRAPH", switch)
        config = config_of("train.epochs=14", "train.eval_every=5", *settings, f"output={tmp_path / switch}")
        assert train(config, Job(Collectives(), device))["cuda_graph"] == (switch == "auto")
        records = map(json.loads, (tmp_path / switch / "metrics.jsonl").read_text().splitlines())
        return [[record.get(name) for name in ("loss", "grad_norm", "val", "test")] for record in records]

    assert run("auto") == run("0")
    printed = capsys.readouterr().out
    assert printed.count("so the step is captured") == printed.count("GTSCALE_CUDA_GRAPH is 0") == 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_on_a_gpu_no_step_waits_and_a_replay_still_times_its_sparse_work():
    trainer = trainer_on(GPU, EVERY_MASK)

    def step_without_waiting():
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.step(2)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    trainer.step(1)
    step_without_waiting()
    trainer.capture()
    _, costs = timed(trainer.job, step_without_waiting, lambda _: ())
    assert 0 < costs.sparse[0] < costs.seconds[0]


class IdleDriver(EmulatedDriver):
    """Lists the launches, and runs none."""

    def __init__(self, device):
        super().__init__(device)
        self.toolchain = "idle"

    def compile(self, variant):
        return b"nothing"

    def load(self, variant, image):
        return {name: name for name in ENTRIES[variant.source]}

    def launch(self, kernel, blocks, arguments):
        self.launches.append((kernel, blocks))


class Watched:
    """A backend that lists the operators inside its calls, which the pretend device cannot see."""

    def __init__(self, backend):
        self._backend, self.operators = backend, set()

    def __getattr__(self, name):
        def call(*arguments):
            with Operations() as seen:
                getattr(self._backend, name)(*arguments)
            self.operators |= {func.overloadpacket for func, _ in seen}

        return call


@pytest.mark.parametrize("overrides", ["train.precision=bf16", f"{EVERY_MASK} model.kernel=unfused", "model.conv=gcn"])
def test_after_the_first_step_the_cuda_backend_reads_nothing_back_and_repeats_its_launches(monkeypatch, overrides):
    monkeypatch.setattr(selfcheck, "check", lambda *_: None)
    trainer, backend = trainer_on(HOST, overrides), CudaBackend(Tuning(hub_degree=16), IdleDriver)

    def step(epoch):
        launches = backend.driver(HOST).launches = []
        with use_backend(watched := Watched(backend)):
            trainer.step(epoch)
        return watched.operators & READS_VALUES, launches

    (first_reads, _), second, third = map(step, (1, 2, 3))
    assert first_reads and second[1]
    assert second == third == (set(), second[1])
