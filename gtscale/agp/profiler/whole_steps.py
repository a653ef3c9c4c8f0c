"""Whole steps through the executor, on small random graphs, show what the interpreter adds to calls and transfers.

A GPU hides the latter behind queued work, so only CPU ranks time their exchanges.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from gtscale.agp.cluster.schema import Cluster, StrategyTime
from gtscale.agp.cost.edge_sample import Floats
from gtscale.agp.cost.replay import Replay
from gtscale.agp.cost.shard_sizes import random_shards
from gtscale.agp.cost.step_time import step_time
from gtscale.agp.cost.work import Rates, Scale
from gtscale.agp.plan import Plan, StepTime
from gtscale.agp.profiler.timer import Timer
from gtscale.agp.workload import Workload
from gtscale.config import load_config
from gtscale.data import GraphSize
from gtscale.kernels.graph import Graph
from gtscale.models.graph_model import GraphModel
from gtscale.nn.dropout import set_step
from gtscale.parallel.replicas import sync_gradients
from gtscale.parallel.shard import Shard, as_shard
from gtscale.parallel.strategies import Request, shard

_NODES, _DEGREE, _FEATURES, _OUTPUTS, _HIDDEN = 512, 8, 32, 8, 64
_TURNS = 4
_CONFIG = load_config(None, ["data.name=synthetic", f"model.hidden={_HIDDEN}"])
TIMED_JOB = Workload(_CONFIG, "a sample", GraphSize(_NODES, _NODES * _DEGREE, _FEATURES, 0, _OUTPUTS))


def time_a_call(timer: Timer) -> float:
    """Return the seconds of one call: those of a step on a graph of almost no nodes, divided by its calls."""
    plan = _plan(1, "single")
    calls = Replay(TIMED_JOB, plan, random_shards(TIMED_JOB, plan), timer.device.type).trace.calls()
    return timer.time(training_step(as_shard(random_graph(8, _DEGREE, timer.device)), _HIDDEN // 2)) / calls


def time_whole_steps(timer: Timer) -> Iterator[StrategyTime]:
    """Yield the times of steps that exchange heads, halos or nothing, which take turns on all ranks at once."""
    graph, group = random_graph(_NODES, _DEGREE, timer.device), timer.collectives.group
    parts = {strategy: shard(graph, Request(strategy, partition="equal"), group) for strategy in ("gp-a2a", "gp-halo")}
    steps = {name: training_step(part, _HIDDEN) for name, part in {**parts, "single": as_shard(graph)}.items()}
    for _ in range(_TURNS):
        for strategy, step in steps.items():
            yield StrategyTime(strategy=strategy, ranks=timer.collectives.size, seconds=timer.time(step))


def exchange_overheads(steps: Sequence[StrategyTime], cluster: Cluster) -> Iterator[StrategyTime]:
    """Yield what is left of each step's time after the prediction from `cluster`, divided by its exchanges.

    The step that exchanges nothing corrects the predicted work, so that a drift in the machine's speed is not put down
    to the exchanges. What is left is negative where transfers cost less in a step than alone.
    """
    rates = Rates(cluster)

    def predict(plan: Plan, scale: Floats) -> StepTime:
        return step_time(TIMED_JOB, rates, plan, random_shards(TIMED_JOB, plan), Scale(*scale))

    alone = {step.ranks: step.seconds for step in steps if step.strategy == "single"}
    for step in steps:
        if step.strategy != "single":
            crowded = predict(_plan(1, "single"), rates.crowding(step.ranks) / rates.crowding(1))
            predicted = predict(_plan(step.ranks, step.strategy), np.full(2, alone[step.ranks] / crowded.seconds))
            yield step.model_copy(update={"seconds": (step.seconds - predicted.seconds) / predicted.exchanges})


def random_graph(nodes: int, degree: int, device: torch.device) -> Graph:
    edges = torch.randint(nodes, (2, nodes * degree), generator=torch.Generator().manual_seed(0))
    return Graph.from_edge_index(edges[:, edges[1].argsort()].to(device), nodes)


def training_step(part: Shard, hidden: int, layers: int = _CONFIG.model.layers) -> Callable[[], None]:
    """Return a function that takes a step of the built-in model as the trainer does."""
    with torch.random.fork_rng(devices=[]):
        model = GraphModel(_FEATURES, _OUTPUTS, layers=layers, hidden=hidden).to(part.device)
        x = torch.rand(part.num_nodes, _FEATURES).to(part.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    rows = torch.arange(int(TIMED_JOB.train_share * part.num_nodes), device=part.device)
    labels = x[rows, :_OUTPUTS].argmax(1)

    def step() -> None:
        model.train().zero_grad()
        set_step(model, 0)
        part.mean(torch.nn.functional.cross_entropy(model(x, part, rows=rows), labels, reduction="none")).backward()
        sync_gradients(model, part)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def _plan(ranks: int, strategy: str) -> Plan:
    return Plan(ranks, _CONFIG.parallel).changed(strategy=strategy)
