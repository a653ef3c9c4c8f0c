"""The zoo's models that work across nodes."""

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn.models import Polynormer, SGFormer
from torch_geometric.utils import degree

from tests.graphs import randn
from tests.pyg.zoo.harness import EDGE_WIDTH, NODES, WIDTH, Entry

W = WIDTH


class Around(nn.Module):
    """Two convolutions, with dropout and `step(self, x, edge_index, batch)` between them. It holds the `parts`."""

    def __init__(self, p, step, **parts):
        super().__init__()
        self.first, self.second, self.p, self.step = pyg.SAGEConv(W, W), pyg.GCNConv(W, 4), p, step
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def drop(self, x):
        return F.dropout(x, self.p, self.training)

    def forward(self, x, edge_index, batch):
        x = self.step(self, self.drop(self.first(x, edge_index).tanh()), edge_index, batch)
        return self.second(self.drop(x), edge_index)


def with_batch(graphs):
    return lambda model, x, graph, edge_attr, ids: model(x, graph, ids % graphs)


def around(step, parts=dict, graphs=1, **options):
    return Entry(lambda p: Around(p, step, **parts()), with_batch(graphs), **options)


def norm(make, graphs=0):
    """An entry for a norm that is given a batch of so many graphs, or no batch."""

    def step(m, x, g, batch):
        return m.norm(x, batch) if graphs else m.norm(x)

    return around(step, lambda: {"norm": make()}, graphs or 1)


def pooled(pool, graphs=3, parts=dict):
    return around(lambda m, x, g, batch: x * m.drop(pool(m, x, batch))[batch], parts, graphs)


def polynormer(p, **options):
    model = Polynormer(W, 8, 4, 2, 2, p, p, p, **options)
    model._global = True
    return model


def gps(p, attn_type="performer", **options):
    attention = {"head_channels": 4, "dropout": p} if attn_type == "performer" else {}
    conv = pyg.TransformerConv(W, 3, 2, edge_dim=EDGE_WIDTH)
    return pyg.GPSConv(W, conv, 2, p, attn_type=attn_type, attn_kwargs=attention, **options)


def call_gps(model, x, graph, edge_attr, ids):
    return model(x, graph, ids * 0, edge_attr=edge_attr)


def papers_linear_attention(m, x, g, batch):
    """Attention in the style of the SGFormer paper: norms of whole tensors, and the number of nodes as a factor."""
    q, k, v = (y.view(-1, 2, 3) for y in m.qkv(x).chunk(3, 1))
    q, k, count = q / torch.norm(q, p=2), k / torch.norm(k, p=2), q.shape[0]
    ones = torch.ones([k.shape[0]], dtype=k.dtype, device=k.device)
    above = torch.einsum("nhm,hmd->nhd", q, torch.einsum("lhm,lhd->hmd", k, v)) + count * v
    below = torch.einsum("nhm,hm->nh", q, torch.einsum("lhm,l->hm", k, ones))[..., None] + count
    return (above / below).flatten(1)


def global_tokens(m, x, g, batch):
    tokens = F.scaled_dot_product_attention(m.tokens, x, x) + m.drop((m.tokens @ x.T).softmax(-1)) @ x
    return x + F.scaled_dot_product_attention(x, tokens, tokens)


def virtual_node(m, x, g, batch):
    node = m.drop(m.lin(x.sum(0, keepdim=True) / x.size(0)))
    return m.join(torch.cat([x, node.expand(x.size(0), -1)], 1))


def own_gcn_norm(m, x, g, batch):
    sources, targets = g
    scale = (degree(targets, x.size(0), x.dtype) + 1).pow(-0.5)
    return m.conv(x, g, scale[sources] * scale[targets])


def degree_features(m, x, g, batch):
    outgoing, incoming = degree(g[0], len(x), x.dtype), degree(g[1], x.size(0), torch.long)
    return x * outgoing.log1p()[:, None] / outgoing.mean() + m.table(incoming.clamp(max=7))


def masked_statistics(m, x, g, batch):
    kept = m.drop(x[m.mask])
    return x - kept.sum(0) / kept.size(0) + x[x[:, 0] > 0].var(0)


class Featureless(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.table, self.model = nn.Embedding(NODES, W), pyg.GAT(W, 8, 2, 4, dropout=p)

    def forward(self, x, edge_index):
        return self.model(self.table.weight, edge_index)


class EdgeStatistics(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.conv = pyg.GATConv(W, 4, dropout=p, edge_dim=EDGE_WIDTH)

    def forward(self, x, edge_index, edge_attr):
        scaled = (edge_attr - edge_attr.mean(0)) / edge_attr.std(0) + edge_attr.sum(0) / edge_attr.size(0)
        return self.conv(x, edge_index, scaled / edge_attr.amax(0))


def dense_attention(m, x, g, batch):
    return (x @ x.T).softmax(1) @ x


# A sum over the nodes is the same under every strategy, so the others take only gp-2d, which cuts nodes and heads.
ON_EVERY_STRATEGY = {"GPSConv with Performer attention", "GCN's normalisation by hand", "statistics of the edges"}
MODELS = {
    "SGFormer": Entry(lambda p: SGFormer(W, 8, 4, 2, 2, p, 2, p), with_batch(1), dtype=torch.float32),
    "Polynormer": Entry(polynormer, with_batch(1)),
    "Polynormer with local attention": Entry(
        lambda p: polynormer(p, local_attn=True, qk_shared=True, pre_ln=True), with_batch(1)
    ),
    "GPSConv with Performer attention": Entry(gps, call_gps),
    "GPSConv with GraphNorm": Entry(lambda p: gps(p, norm="graph_norm"), call_gps),
    "GPSConv in a checkpoint": around(
        lambda m, x, g, batch: checkpoint(m.gps, x, g, use_reentrant=False),
        lambda: {"gps": pyg.GPSConv(W, pyg.GCNConv(W, W), 2, attn_type="performer", norm="layer_norm")},
    ),
    "linear attention by einsum": around(papers_linear_attention, lambda: {"qkv": nn.Linear(W, 3 * W)}),
    "attention between channels": around(lambda m, x, g, batch: x @ (F.normalize(x, dim=0).T @ x).softmax(1)),
    "global tokens": around(global_tokens, lambda: {"tokens": nn.Parameter(randn(3, W))}),
    "virtual node": around(virtual_node, lambda: {"lin": nn.Linear(W, W), "join": nn.Linear(2 * W, W)}),
    "softmax over nodes": around(lambda m, x, g, batch: x.softmax(0) + F.log_softmax(x, 0) + x.logsumexp(0)),
    "standardised features": around(lambda m, x, g, batch: (x - x.mean(0)) / x.std(0) / x.abs().max()),
    "GCN with BatchNorm": Entry(lambda p: pyg.GCN(W, 8, 2, 4, dropout=p, norm="batch_norm")),
    "GraphSAGE with LayerNorm": Entry(lambda p: pyg.GraphSAGE(W, 8, 2, 4, dropout=p, norm="layer_norm")),
    "LayerNorm of three graphs": norm(lambda: pyg.LayerNorm(W), 3),
    "GraphNorm": norm(lambda: pyg.GraphNorm(W)),
    "InstanceNorm": norm(lambda: pyg.InstanceNorm(W, affine=True, track_running_stats=True)),
    "InstanceNorm of three graphs": norm(lambda: pyg.InstanceNorm(W, track_running_stats=True), 3),
    "PairNorm": norm(pyg.PairNorm),
    "MeanSubtractionNorm": norm(pyg.MeanSubtractionNorm, 3),
    "GraphSizeNorm": norm(pyg.GraphSizeNorm),
    "DiffGroupNorm": norm(lambda: pyg.DiffGroupNorm(W, 2, lamda=0.5)),
    "global_add_pool": pooled(lambda m, x, batch: pyg.global_add_pool(x, batch)),
    "global_mean_pool": pooled(lambda m, x, batch: pyg.global_mean_pool(x, batch)),
    "global_max_pool": pooled(lambda m, x, batch: pyg.global_max_pool(x, batch) + pyg.global_max_pool(x, None)),
    "AttentionalAggregation": pooled(
        lambda m, x, batch: m.pool(x, batch), parts=lambda: {"pool": pyg.AttentionalAggregation(nn.Linear(W, 1))}
    ),
    "Set2Set": pooled(lambda m, x, batch: m.pool(x, batch)[:, W:], parts=lambda: {"pool": pyg.Set2Set(W, 2)}),
    "MultiAggregation": pooled(
        lambda m, x, batch: m.pool(x, batch),
        parts=lambda: {"pool": pyg.MultiAggregation(["min", "std", "softmax"], mode="sum")},
    ),
    "GCN's normalisation by hand": around(own_gcn_norm, lambda: {"conv": pyg.GCNConv(W, W, normalize=False)}),
    "degrees as features": around(degree_features, lambda: {"table": nn.Embedding(8, W)}),
    "an embedding for each node": around(
        lambda m, x, g, batch: x * m.table(torch.arange(x.size(0), device=x.device)) + m.lin(m.table.weight),
        lambda: {"table": nn.Embedding(NODES, W), "lin": nn.Linear(W, W)},
    ),
    "an embedding in place of features": Entry(Featureless),
    "positional encodings in a buffer": around(
        lambda m, x, g, batch: m.lin(torch.cat([x, m.positions], 1)),
        lambda: {"positions": randn(NODES, 2), "lin": nn.Linear(W + 2, W)},
    ),
    "statistics of masked nodes": around(masked_statistics, lambda: {"mask": torch.arange(NODES) % 3 > 0}),
    "statistics of the edges": Entry(
        EdgeStatistics, lambda model, x, graph, edge_attr, ids: model(x, graph, edge_attr)
    ),
    "noise for each node": around(  # PyG draws other noise, so it is compared only between rank counts.
        lambda m, x, g, batch: x + m.p * torch.randn_like(x) * (torch.rand(x.size(0), 1, device=x.device) < 0.5)
    ),
    "GPSConv with dense attention": Entry(
        lambda p: gps(p, "multihead"), call_gps, refused="GPSConv.*dense attention.*attn_type='performer'"
    ),
    "dense attention by hand": around(dense_attention, refused="`matmul` relates all pairs.*SGFormer"),
    "TopKPooling": Entry(
        lambda p: pyg.TopKPooling(W, NODES),
        lambda model, x, graph, edge_attr, ids: model(x, graph)[0],
        refused="TopKPooling",
    ),
}
