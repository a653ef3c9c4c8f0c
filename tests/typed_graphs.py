"""A small typed graph with the awkward cases, and a step that any model of dicts takes on it."""

import copy

import pandas as pd
import torch
import yaml
from torch_geometric.data import HeteroData

import gtscale
from gtscale.nn.dropout import make_key
from gtscale.parallel.typed.shard import TypedShard
from tests.graphs import assert_near
from tests.ranks import run_ranks

# There are fewer venues than ranks, and no relation leads to a funder.
COUNTS = {"author": 25, "paper": 40, "venue": 2, "funder": 5}
WIDTHS = {"author": 3, "paper": 8, "venue": 2, "funder": 8}
CITES, WRITES, EMPTY = ("paper", "cites", "paper"), ("author", "writes", "paper"), ("author", "chairs", "venue")
EDGE_COUNTS = {
    WRITES: 70,
    CITES: 120,  # with loops and duplicates
    EMPTY: 0,
    ("paper", "rev_writes", "author"): 60,
    ("author", "reviews", "paper"): 9,  # Most authors are no source of it.
    ("paper", "in", "venue"): 30,
    ("venue", "prints", "paper"): 30,
    ("funder", "pays", "author"): 12,
}
METADATA = list(COUNTS), list(EDGE_COUNTS)
FOLDS = ["train", "val", "train", "test", "train"] * 8  # of the papers
# Each strategy, each rank count and each kind of node order occurs.
LAYOUTS = [
    (1, "gp-ag", "locality"),
    (2, "gp-a2a", "balanced"),
    (3, "gp-ag", "scattered"),
    (3, "gp-a2a", "scattered"),
    (4, "gp-halo", "balanced"),
    (4, "gp-2d", "scattered"),
]


def hetero_data(dtype=torch.float32):
    data, generator = HeteroData(), torch.Generator().manual_seed(0)
    for name, count in COUNTS.items():
        data[name].x = torch.randn(count, WIDTHS[name], generator=generator).to(dtype)
    for relation, count in EDGE_COUNTS.items():
        ends = [torch.randint(COUNTS[name], (count,), generator=generator) for name in relation[::2]]
        data[relation].edge_index = torch.stack(ends)
    data[CITES].edge_index[:, :4] = torch.tensor([[0, 0, 3, 5], [0, 0, 5, 3]])
    data["author", "reviews", "paper"].edge_index[:, 0] = data[WRITES].edge_index[:, 0]
    data[WRITES].edge_attr = torch.randn(EDGE_COUNTS[WRITES], 2, generator=generator).to(dtype)
    return data


def shard_of(data, group, ranks, strategy, partition):
    if partition == "scattered":
        partition = {name: (torch.arange(count) * 7 + len(name)) % 11 % ranks for name, count in COUNTS.items()}
    return gtscale.shard(
        data, strategy, group=group, partition=partition, head_groups=2 if strategy == "gp-2d" else None
    )


def perturbed(model):
    """Move every weight, so that none that starts at 0 or 1 can hide a fault."""
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def step(model, data, graph, edge_dropout=0.0, with_edges=False):
    """Return the outputs and all gradients of one step on an `edge_index_dict` or a typed shard."""
    is_shard, model = isinstance(graph, TypedShard), copy.deepcopy(model)
    nodes = graph.nodes if is_shard else {name: torch.arange(count) for name, count in COUNTS.items()}
    x_dict = {name: x[nodes[name]].requires_grad_() for name, x in data.x_dict.items()}
    extra = [{WRITES: data[WRITES].edge_attr[graph[WRITES].edges if is_shard else ...]}] if with_edges else []
    gtscale.set_step(model, 3, seed=7)
    given = TypedShard(graph.flat.dropping_edges(edge_dropout, make_key("edges"))) if edge_dropout else graph
    out = model(x_dict, given, *extra)
    errors = torch.cat([(y - nodes[name][:, None].sin()).square().flatten() for name, y in out.items()])
    (graph.mean(errors) if is_shard else errors.mean()).mul(100).backward()
    if is_shard:
        gtscale.sync_gradients(model, graph)
    rows = {("output", name): y.detach() for name, y in out.items()}
    rows |= {("input", name): torch.zeros_like(x) if x.grad is None else x.grad for name, x in x_dict.items()}
    found = {key: graph.node_set(key[1]).gather(x) if is_shard else x for key, x in rows.items()}
    return found | {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in model.named_parameters()}


def assert_same(found, expected, tolerance=3e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_near(found[name], expected[name], tolerance, str(name))


def assert_same_on_ranks(model, data, layout, expected, **options):
    for found in run_ranks(layout[0], lambda group: step(model, data, shard_of(data, group, *layout), **options)):
        assert_same(found, expected)


def write_job(folder, labels=lambda classes: classes):
    """Write the graph as tables, and return a job whose papers have the class that their authors' features point to."""
    data, node_types, edge_types = hetero_data(), {}, {}
    writers, papers = data[WRITES].edge_index
    votes = torch.zeros(COUNTS["paper"], 3).index_add_(0, papers, data["author"].x[writers])
    for name, x in data.x_dict.items():
        table = pd.DataFrame(x.numpy()).add_prefix("x").assign(id=range(len(x)))
        node_types[name] = {"path": str(folder / f"{name}.csv"), "id": "id"}
        if name != "venue":  # It has no features.
            node_types[name]["features"] = ["x*"]
        if name == "paper":
            table = table.assign(field=labels(votes.argmax(1)).numpy(), fold=FOLDS)
            node_types[name] |= {"label": "field", "split": "fold"}
        table.to_csv(node_types[name]["path"], index=False)
    for (source, name, target), edges in data.edge_index_dict.items():
        pd.DataFrame(edges.T.numpy(), columns=["source", "target"]).to_csv(path := folder / f"{name}.csv", index=False)
        edge_types[name] = {"path": str(path), "source_type": source, "target_type": target}
    job = {
        "data": {"node_types": node_types, "edge_types": edge_types, "undirected": False},
        "model": {"hidden": 16, "heads": 4, "layers": 2},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"
