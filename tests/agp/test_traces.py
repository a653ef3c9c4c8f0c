"""The shipped traces are current, and any other model is traced when it is planned."""

import json
import random
import socket
import threading
import weakref
from itertools import combinations

import pytest
import torch

from gtscale.agp.cluster.schema import read_profile
from gtscale.agp.search import Planner
from gtscale.agp.trace import lookup, shipped, symbols, tracer
from gtscale.agp.trace.schema import Variant
from gtscale.runtime.watchdog import heartbeats
from tests.agp.conftest import cluster_with, small_workload

RENEW = "Run `python -m gtscale.agp.trace` to renew the traces."
SIZE = "--nodes=1M", "--edges=20M", "--cluster=a100-nvlink", "--max-gpus=2", "--json"

MODELS = """
import torch
from torch_geometric.nn import SAGEConv

class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels, width=8):
        super().__init__()
        self.first, self.second = SAGEConv(in_channels, width), SAGEConv(width, out_channels)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)

class Quadratic(Net):
    def forward(self, x, edge_index):
        return super().forward(x + torch.zeros(len(x) ** 2).sum(), edge_index)

class ForOneGraph(Net):
    def forward(self, x, edge_index):
        return super().forward(x + torch.zeros(600, 1), edge_index)

class Centred(Net):
    def forward(self, x, edge_index):
        return super().forward(x - x.median(0).values, edge_index)

class Frozen(Net):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)
        self.table = torch.nn.Parameter(torch.zeros(1000, 1000), requires_grad=False)
"""


@pytest.fixture
def models(tmp_path, monkeypatch):
    (tmp_path / "traced_models.py").write_text(MODELS)
    monkeypatch.syspath_prepend(tmp_path)


def covering(conv, together):
    """Return few of a layer's cases, in which every `together` settings occur with each other."""
    cases = list(shipped.cases(conv))
    random.Random(0).shuffle(cases)
    settings = [set(combinations(enumerate(shipped.key_of(*case).split()), together)) for case in cases]
    missing, chosen = set().union(*settings), []
    while missing:
        best = max(range(len(cases)), key=lambda index: len(settings[index] & missing))
        missing -= settings[best]
        chosen.append(cases[best])
    return chosen


@pytest.mark.parametrize("together", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("conv", shipped.SHIPPED_LAYERS)
def test_the_shipped_traces_are_current(conv, together):
    assert all(shipped.shipped_trace(*case) for case in shipped.cases(conv)), RENEW
    for case in covering(conv, together):
        assert shipped.shipped_trace(*case) == tracer.trace_built_in(*case), RENEW


@pytest.mark.parametrize(
    "model",
    [
        "model.layers=5 model.hidden=36 model.heads=6",
        "model.layers=1 model.conv=gat train.precision=bf16",
        "model.layers=2 model.conv=sage model.block=plain",
    ],
)
def test_a_shipped_trace_predicts_what_a_trace_of_the_very_model_does(monkeypatch, model):
    def candidates():
        return Planner(small_workload(*model.split()), cluster_with(1e8)).candidates(2)

    stretched = candidates()
    monkeypatch.setattr(lookup, "shipped_trace", lambda *_: None)
    for one, other in zip(stretched, candidates(), strict=True):
        assert (one.plan, one.time.bytes_sent) == (other.plan, pytest.approx(other.time.bytes_sent))
        assert one.seconds == pytest.approx(other.seconds, rel=0.03)
        if "layers=1" in model:  # The shipped trace also counts what earlier blocks would derive from the graph.
            assert one.memory.pop("graph") > other.memory.pop("graph")
        assert one.memory == pytest.approx(other.memory, rel=0.03)


@pytest.mark.parametrize("head_groups", [1, 2])
@pytest.mark.parametrize("exchange", ["none", "halo"])
@pytest.mark.parametrize("conv", ["transformer", "hgt", "sehgnn"])
def test_no_two_counts_grow_alike_from_probe_to_probe(conv, exchange, head_groups):
    """Counts that are in proportion on both probes must be so on any graph, such as a third with prime sizes."""
    variant = Variant(exchange, head_groups, False, False, "exact", False, False)
    third = tracer._Probe(7, 14 * 101, 7 * 331, 17, 23, 1009, 613, 2003, 2 * 433, 2 * 281, 41, 53, 67, 83, 97)
    workload = small_workload(f"model.conv={conv}")
    values = [
        probe._asdict() | {"own_heads": -(-probe.heads // head_groups)} | tracer._sample(probe, variant, workload)[1]
        for probe in (*tracer._PROBES, third)
    ]
    matcher = symbols.Matcher(*values[:2])
    for size in symbols._candidates():
        if not all(symbol in values[0] for term in size for symbol in term):
            continue
        first, second, expected = (size.at(each) for each in values)
        if first and first.denominator == second.denominator == 1:
            assert matcher.dimension(int(first), int(second)).at(values[2]) == expected


def test_only_a_layer_that_can_send_its_inputs_is_told_to():
    def sends_inputs(conv):
        candidates = Planner(small_workload(f"model.conv={conv}"), cluster_with(1e5)).candidates(2)
        return any(found.plan.parallel.send_inputs for found in candidates)

    assert [conv for conv in shipped.SHIPPED_LAYERS if sends_inputs(conv)] == ["transformer"]


def test_a_users_class_is_planned_as_it_is(agp, models):
    def single(width):
        status, out, errors = agp("plan", "model.class=traced_models:Net", f"model.args.width={width}", *SIZE)
        assert status == 0, errors
        return json.loads(out)["candidates"][0]

    narrow, wide = single(8), single(512)
    assert wide["memory_bytes"]["weights"] == 16 * (2 * 128 * 512 + 512 + 2 * 512 * 40 + 40)
    assert wide["memory_bytes"]["activations"] > 4 * 1e6 * 512 > narrow["memory_bytes"]["activations"]
    assert wide["dense_seconds"] > 5 * narrow["dense_seconds"]


def test_frozen_weights_are_held_but_not_sent(agp, models):
    plain, frozen = (
        json.loads(agp("plan", f"model.class=traced_models:{name}", *SIZE)[1])["best"] for name in ("Net", "Frozen")
    )
    assert frozen["memory_bytes"]["weights"] - plain["memory_bytes"]["weights"] == 4e6
    saved, saved_with_frozen = (found["host_memory_bytes"]["checkpoints"] for found in (plain, frozen))
    assert saved_with_frozen / saved == pytest.approx(1 + 2 * 4e6 / plain["memory_bytes"]["weights"])
    assert (frozen["gpus"], frozen["communication_seconds"]) == (2, plain["communication_seconds"])


def test_a_class_for_one_rank_gets_that_plan_and_the_reason(agp, models):
    answer = json.loads(agp("plan", "model.class=traced_models:Centred", *SIZE)[1])
    assert [found["gpus"] for found in answer["candidates"]] == [1]
    assert "works across rows" in " ".join(answer["notes"])


def test_a_class_for_one_rank_that_does_not_fit_gets_advice(agp, models):
    answer = json.loads(agp("plan", "model.class=traced_models:Centred", *SIZE, "--memory=0.1")[1])
    assert answer["best"] is None
    assert "of memory for each rank" in answer["reason"]


@pytest.mark.slow
def test_a_class_is_profiled_without_a_download(agp, models, tmp_path):
    (tmp_path / "data").touch()  # A download would fail before its first request, since it cannot make its folder.
    job = "data.name=reddit", f"data.root={tmp_path / 'data'}", "model.class=traced_models:Net"
    assert agp("profile", *job, "--quick", "--out", tmp_path / "cluster.json")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("knowledge", ["max", "lstm"])
def test_pygs_jumping_knowledge_is_planned_on_several_ranks(agp, knowledge):
    words = "class=torch_geometric.nn:GCN", "args.hidden_channels=16", "args.num_layers=2", f"args.jk={knowledge}"
    answer = json.loads(agp("plan", *(f"model.{word}" for word in words), *SIZE)[1])
    assert len(answer["candidates"]) == 4, answer["notes"]


@pytest.mark.slow
def test_a_class_is_profiled_on_the_graph_that_it_is_for(agp, tmp_path):
    words = "class=torch_geometric.nn:GAT", "args.hidden_channels=16", "args.num_layers=2", "args.edge_dim=4"
    job = "data.name=synthetic", "data.synthetic.edge_features=4", *(f"model.{word}" for word in words)
    assert agp("profile", *job, "--quick", "--out", tmp_path / "cluster.json")[0] == 0
    assert {sample.shape.edge_features for sample in read_profile(tmp_path / "cluster.json").compute.kernels} >= {4}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_such_module:Net", "there is no module no_such_module"),
        ("traced_models:Absent", "Absent"),
        ("traced_models:Quadratic", "cannot follow the model's sizes"),
        ("traced_models:ForOneGraph", "on a shard of 28 made-up nodes"),
    ],
)
def test_a_class_that_cannot_be_traced_is_refused(agp, models, name, cause):
    status, out, errors = agp("plan", f"model.class={name}", *SIZE)
    assert (status, out, cause in errors) == (2, "", True)


def test_heartbeats_keep_no_tensor_of_a_recording_alive(monkeypatch):
    """A heartbeat reads the main thread's frame. If it kept that, tensors would end later in one of two recordings."""

    def beat_from_a_frame_with_a_tensor():
        x = torch.ones(1)
        beating.start()
        assert named.wait(10)
        return weakref.ref(x)

    named, returned = threading.Event(), threading.Event()
    beating = threading.Thread(target=heartbeats._own_heartbeat, args=(1,))
    monkeypatch.setattr(socket, "gethostname", lambda: (named.set(), returned.wait(10), "host")[2])
    is_alive = beat_from_a_frame_with_a_tensor()() is not None
    returned.set()
    beating.join()
    assert not is_alive
