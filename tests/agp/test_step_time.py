"""The model of time, on made-up hardware whose answers can be worked out by hand."""

from dataclasses import replace

import pytest

from gtscale.agp.cluster.presets import PRESETS
from gtscale.agp.cluster.schema import Crowding, StrategyTime
from gtscale.agp.cost.replay import Replay
from gtscale.agp.cost.shard_sizes import random_shards
from gtscale.agp.cost.step_time import step_time
from gtscale.agp.cost.work import Rates
from gtscale.agp.plan import Plan
from gtscale.agp.profiler import whole_steps
from gtscale.agp.search import Planner
from gtscale.agp.workload import sized_workload
from gtscale.config import load_config
from gtscale.data import GraphSize
from tests.agp.conftest import cluster_with

NODES, EDGES, RATE = 100_000, 4_000_000, 1e8
WORKLOAD = sized_workload(load_config(None, ["data.name=synthetic"]), GraphSize(NODES, EDGES, 32, 0, 8))


def plan_of(ranks, strategy, **settings):
    return Plan(ranks, WORKLOAD.config.parallel).changed(strategy=strategy, **settings)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_transfers_follow_the_papers_formulas(ranks):
    planner, tensor = Planner(WORKLOAD, cluster_with(RATE, 8)), NODES * 128 * 4
    gathering, swapping = (planner.predict(plan_of(ranks, name)).time for name in ("gp-ag", "gp-a2a"))
    assert gathering.transfers == pytest.approx(3 * 4 * tensor * (ranks - 1) / ranks / RATE)
    assert swapping.transfers == pytest.approx(3 * 8 * tensor * (ranks - 1) / ranks**2 / RATE)
    for saving in ({"send_inputs": True}, {"wire": "bf16"}):
        assert planner.predict(plan_of(ranks, "gp-ag", **saving)).time.transfers == pytest.approx(
            gathering.transfers / 2
        )
    again = planner.predict(plan_of(ranks, "gp-ag", recompute=True)).time
    assert again.transfers == pytest.approx(1.5 * gathering.transfers)


def test_overlap_hides_no_more_than_the_work_on_local_edges():
    bare, hidden = (
        Planner(WORKLOAD, cluster_with(RATE / 100, overlap=share)).predict(plan_of(2, "gp-ag")).time for share in (0, 1)
    )
    assert bare.communication.value == pytest.approx(bare.transfers, rel=0.01)
    # The queries' two gradients are added meanwhile too. The last layer has queries for 60% of the nodes.
    adding = (1 + 1 + 0.6) * (NODES / 2) * 128 * 8 / 0.8e9
    assert bare.seconds - hidden.seconds == pytest.approx(bare.sparse.value / 2 + adding, rel=0.001)


@pytest.mark.parametrize(
    ("ranks", "overrides", "chunked"),
    [
        (2, "", True),
        (4, "", True),
        (8, "", False),
        (2, "model.kernel=unfused", False),
        (2, "train.edge_dropout=0.1", False),
    ],
)
def test_the_all_to_all_hides_behind_the_forward_pass_over_own_rows(ranks, overrides, chunked):
    config = load_config(None, ["data.name=synthetic", "data.fractions=[0.9,0.05,0.05]", *overrides.split()])
    workload = sized_workload(config, GraphSize(4000, 10_000_000, 32, 0, 8))  # Copies hide a little too.
    bare, hidden = (
        Planner(workload, cluster_with(RATE / 1000, 8, overlap=share)).predict(plan_of(ranks, "gp-a2a")).time
        for share in (0, 1)
    )
    forward = bare.sparse.value / 3
    assert (bare.seconds - hidden.seconds) / forward == pytest.approx(chunked / ranks, abs=0.01)


def test_the_slowest_shard_sets_the_pace():
    plan, cluster = plan_of(2, "gp-ag"), cluster_with(1e15)
    even = random_shards(WORKLOAD, plan)
    uneven = replace(even, local=even.local * [1.5, 0.5], remote=even.remote * [1.5, 0.5])
    before, after = (step_time(WORKLOAD, Rates(cluster), plan, shards) for shards in (even, uneven))
    assert 0.4 < (after.seconds - before.seconds) / before.sparse.value < 0.5


def test_ranks_that_share_cores_are_slower():
    crowding = [Crowding(ranks=ranks, sparse=time, dense=time) for ranks, time in ((1, 1), (2, 1), (4, 2))]
    free = cluster_with(1e15, 4)
    crowded = free.model_copy(update={"crowding": crowding})
    times = [Planner(WORKLOAD, cluster).predict(plan_of(4, "gp-a2a")).seconds for cluster in (free, crowded)]
    assert times[1] == pytest.approx(2 * times[0])


@pytest.mark.parametrize(
    ("ranks", "strategy", "seconds"),
    [(1, "single", 0), (2, "gp-ag", 2 * 2), (3, "gp-halo", 2 * 3), (4, "gp-a2a", 6 * 6), (4, "gp-2d", 8 * 6)],
)
def test_every_exchange_of_a_layer_pays_its_strategys_overhead(ranks, strategy, seconds):
    timed = [("gp-halo", 2, 2), ("gp-halo", 4, 4), ("gp-a2a", 4, 6)]
    exchanges = [StrategyTime(strategy=name, ranks=count, seconds=time) for name, count, time in timed]
    bare, plan = cluster_with(RATE, 4), plan_of(ranks, strategy, head_groups=2)
    before, after = (
        Planner(WORKLOAD, c).predict(plan) for c in (bare, bare.model_copy(update={"exchanges": exchanges}))
    )
    assert after.seconds - before.seconds == pytest.approx(3 * seconds)


@pytest.mark.parametrize("drift", [1, 2])
def test_a_whole_step_of_the_profile_is_predicted_as_it_was_timed_without_the_drift(drift):
    bare = cluster_with(RATE)
    alone, split = (
        Planner(whole_steps.TIMED_JOB, bare).predict(plan_of(*how)) for how in ((1, "single"), (2, "gp-a2a"))
    )
    assert split.seconds < 0.5
    timed = [
        StrategyTime(strategy="single", ranks=2, seconds=drift * alone.seconds),
        StrategyTime(strategy="gp-a2a", ranks=2, seconds=1 + (drift - 1) * split.time.compute),
    ]
    cluster = bare.model_copy(update={"exchanges": list(whole_steps.exchange_overheads(timed, bare))})
    assert Planner(whole_steps.TIMED_JOB, cluster).predict(plan_of(2, "gp-a2a")).seconds == pytest.approx(1)


def on_h100s(ranks, *overrides, edges=40_000, call_seconds=1e-3):
    """Predict a job on H100s whose host takes `call_seconds` to launch each call."""
    preset = PRESETS["h100-nvlink"]
    cluster = preset.model_copy(update={"compute": preset.compute.model_copy(update={"call_seconds": call_seconds})})
    config = load_config(None, ["data.name=synthetic", *overrides])
    workload = sized_workload(config, GraphSize(edges // 40, edges, 32, 0, 8))
    plan = Plan(ranks, config.parallel).changed(strategy="gp-ag" if ranks > 1 else "single")
    calls = Replay(workload, plan, random_shards(workload, plan), "cuda").trace.calls()
    return Planner(workload, cluster).predict(plan).seconds, calls * call_seconds


def test_a_small_step_on_several_gpus_takes_as_long_as_its_launches():
    seconds, launching = on_h100s(2)
    assert launching < seconds < 1.01 * launching


def test_a_host_launches_ahead_while_its_gpu_works():
    (seconds, launching), (without_launches, _) = (on_h100s(2, edges=10**9, call_seconds=each) for each in (1e-3, 1e-9))
    assert seconds > 3 * launching and seconds - without_launches < 0.1 * launching


@pytest.mark.parametrize(
    ("override", "is_replayed"),
    [
        ("model.conv=gcn", True),
        ("train.epochs=14", True),
        ("train.epochs=13", False),
        ("train.trace=true", False),
        ("data.task=link", False),
        ("parallel.features=host", False),
        ("train.edge_dropout=0.1 train.edge_priority=true", False),
    ],
)
def test_one_gpu_does_not_wait_for_launches_if_its_step_can_be_a_cuda_graph(override, is_replayed):
    seconds, launching = on_h100s(1, *override.split())
    assert (seconds < 0.02 * launching) if is_replayed else (seconds > launching)
