"""What an entry of the zoo is, and how it is run on the whole graph and on shards."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import gtscale
from tests.graphs import assert_near, randn, random_edges
from tests.ranks import run_ranks

NODES, EDGES, WIDTH, EDGE_WIDTH = 41, 190, 6, 3
EDGE_INDEX = random_edges(NODES, NODES, EDGES)  # It has duplicates, loops, and nodes that no edge enters.
GRAPH = gtscale.Graph.from_edge_index(EDGE_INDEX, NODES)
X, EDGE_ATTR = randn(NODES, WIDTH), randn(EDGES, EDGE_WIDTH, seed=1)
# In fp64 even a term of 1 / nodes is far above the rounding.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}


@dataclass(frozen=True)
class Entry:
    """A PyG model in the zoo.

    Attributes:
        make: Builds the model from its dropout rate. The model takes `WIDTH` features and returns a row for each node.
        call: Calls it, given the model, the rank's `x`, the graph, the rank's `edge_attr` and the rank's node ids.
        refused: If the model must be refused on several ranks, a pattern that the message must match.
        dtype: The type of its weights and inputs.
    """

    make: Callable[[float], nn.Module]
    call: Callable = lambda model, x, graph, edge_attr, ids: model(x, graph)
    refused: str | None = None
    dtype: torch.dtype = torch.float64

    def build(self, dropout=0.0):
        torch.manual_seed(0)
        return self.make(dropout).to(self.dtype)

    @torch.no_grad()
    def warm_up(self, model):
        """Run a converted model once, so that each of its copies need not check its layers again."""
        part = gtscale.shard(GRAPH)
        self.call(model.eval(), X.to(self.dtype), part, EDGE_ATTR.to(self.dtype), part.nodes)
        model.train()

    def step(self, model, part=None):
        """Return the outputs, gradients and buffers after one training step: on a shard, or else on `edge_index`."""
        model, whole = copy.deepcopy(model), part or gtscale.shard(GRAPH)
        x, edge_attr = (values.to(whole.device, self.dtype, copy=True) for values in (X, EDGE_ATTR))
        inputs = nn.ParameterDict({"x": x, "edge_attr": edge_attr})
        gtscale.set_step(model, 3)
        out = self.call(model, inputs.x[whole.nodes], part or EDGE_INDEX, inputs.edge_attr[whole.edges], whole.nodes)
        whole.mean((out - randn(NODES, *out.shape[1:]).to(whole.device)[whole.nodes]).square()).backward()
        both = nn.ModuleDict({"model": model, "inputs": inputs})
        gtscale.sync_gradients(both, whole)
        gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in both.named_parameters()}
        return {"out": whole.gather(out.detach())} | gradients | dict(model.named_buffers())

    def on_ranks(self, model, ranks, strategies, **options):
        """Return the result of `step` on every rank, under each of the strategies."""

        def work(group):
            return [self.step(model, gtscale.shard(GRAPH, name, group=group, **options)) for name in strategies]

        return [result for results in run_ranks(ranks, work) for result in results]

    def assert_same(self, actual, expected):
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert_near(actual[name], value, TOLERANCE[self.dtype], name)
