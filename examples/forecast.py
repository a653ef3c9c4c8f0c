"""Forecast the speeds on Los Angeles's highways with an encoder, a processor and a decoder.

The encoder carries each sensor's last hour to a small mesh, the processor works on the mesh, and the decoder carries
the result back. Every window of time is one sample on the same three graphs.

The data is los-loop (Zhao et al., arXiv 1811.05320), from the folder `data` of github.com/lehaifeng/T-GCN.
"""

import argparse
import copy
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import gtscale
from gtscale import Graph, Shard

STEPS_IN, STEPS_OUT = 12, 3  # of five minutes each
WIDTH, HEADS, EDGE_WIDTH, DROPOUT = 32, 4, 4, 0.1
BATCH, LEARNING_RATE = 32, 5e-3


class Shards(NamedTuple):
    encoder: Shard  # from the sensors to the mesh
    mesh: Shard
    decoder: Shard  # from the mesh to the sensors


def make_graphs(adjacency: Tensor) -> list[Graph]:
    """Return the graphs of `Shards`. The mesh is a few sensors, chosen so that every sensor is near one of them."""
    near = (adjacency > 0) | (adjacency.T > 0) | torch.eye(len(adjacency), dtype=torch.bool)
    centres, left = [], torch.ones(len(near), dtype=torch.bool)
    while left.any():
        centres.append(int((near & left).sum(1).argmax()))
        left &= ~near[centres[-1]]
    covers = near[centres].float()  # [mesh nodes, sensors]
    matrices = covers.T, covers @ near.float() @ covers.T, covers  # Each has a row for each source.
    return [Graph.from_edge_index(matrix.nonzero().T, tuple(matrix.shape)) for matrix in matrices]


def make_shards(graphs: list[Graph], strategy: str, sample_groups: int) -> Shards:
    """Shard the graphs so that each one's rows pass to the next as they are."""
    mesh = gtscale.shard(graphs[1], strategy, sample_groups=sample_groups)
    encoder = gtscale.shard(graphs[0], strategy, targets=mesh, partition="locality")
    decoder = gtscale.shard(graphs[2], strategy, sources=mesh, targets=encoder.sources)
    return Shards(encoder, mesh, decoder)


def mlp(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_channels, WIDTH), nn.GELU(), nn.Linear(WIDTH, out_channels))


class Block(nn.Module):
    """Attention from the sources to the targets, with a learned vector for each edge, and then an MLP."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.edge_attr = nn.Parameter(torch.randn(graph.num_edges, EDGE_WIDTH))
        self.conv = gtscale.nn.TransformerConv(WIDTH, WIDTH // HEADS, HEADS, edge_dim=EDGE_WIDTH)
        self.dropout, self.norm, self.mlp = gtscale.nn.Dropout(DROPOUT), nn.LayerNorm(WIDTH), mlp(WIDTH, WIDTH)

    def forward(self, sources: Tensor, targets: Tensor, part: Shard) -> Tensor:
        update = self.conv((sources, targets), part, self.edge_attr[part.edges])
        x = targets + self.dropout(update, part, samples=True)
        return x + self.mlp(self.norm(x))


class Forecaster(nn.Module):
    """Maps `[samples, sensors, STEPS_IN]` speeds to the `[samples, sensors, STEPS_OUT]` that follow."""

    def __init__(self, graphs: list[Graph], mean: float, deviation: float) -> None:
        super().__init__()
        self.mean, self.deviation = mean, deviation
        self.mesh_nodes, self.sensors = (nn.Parameter(0.1 * torch.randn(g.num_nodes, WIDTH)) for g in graphs[1:])
        self.encoder, self.processor, self.decoder = map(Block, graphs)
        self.embed, self.head = mlp(STEPS_IN, WIDTH), mlp(WIDTH, STEPS_OUT)

    def forward(self, speeds: Tensor, parts: Shards) -> Tensor:
        x = self.embed((speeds - self.mean) / self.deviation) + self.sensors[parts.encoder.source_nodes]
        h = self.encoder(x, self.mesh_nodes[parts.mesh.nodes], parts.encoder)
        h = self.processor(h, h, parts.mesh)
        return speeds[..., -1:] + self.deviation * self.head(self.decoder(h, x, parts.decoder))


def squared_error(forecast: Tensor, windows: Tensor, part: Shard) -> Tensor:
    return part.mean((forecast - windows[..., STEPS_IN:]).square())


@torch.no_grad()
def rmse(model: Forecaster, windows: Tensor, parts: Shards) -> float:
    own = windows[parts.decoder.samples]
    return squared_error(model.eval()(own[..., :STEPS_IN], parts), own, parts.decoder).sqrt().item()


def log(line: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(line, flush=True)


def train(model: Forecaster, windows: Tensor, validation: Tensor, parts: Shards, epochs: int) -> None:
    """Train the model, and leave it with the weights of the epoch that is best on `validation`."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    steps, part = epochs * -(-len(windows) // BATCH), parts.decoder
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps)
    shuffling, best = torch.Generator().manual_seed(0), (torch.inf, model.state_dict())
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in torch.randperm(len(windows), generator=shuffling).split(BATCH):
            own = windows[batch[part.samples]]
            gtscale.set_step(model.train(), schedule.last_epoch)
            optimizer.zero_grad()
            loss = squared_error(model(own[..., :STEPS_IN], parts), own, part)
            loss.backward()
            gtscale.sync_gradients(model, part)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        score = rmse(model, validation, parts)
        log(f"epoch {epoch} loss {np.mean(losses):.5f} validation RMSE {score:.5f}")
        if score < best[0]:
            best = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It holds los_adj.csv and los_speed.csv.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights")
    parser.add_argument("--strategy", default="gp-halo")
    parser.add_argument("--sample-groups", type=int, default=1, help="Each group of ranks takes other windows.")
    args = parser.parse_args()
    if not all((args.folder / name).is_file() for name in ("los_adj.csv", "los_speed.csv")):
        parser.error(f"{args.folder} must hold los_adj.csv and los_speed.csv")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")

    adjacency = torch.from_numpy(np.loadtxt(args.folder / "los_adj.csv", np.float32, delimiter=","))
    speeds = torch.from_numpy(np.loadtxt(args.folder / "los_speed.csv", np.float32, delimiter=",", skiprows=1))
    graphs = make_graphs(adjacency)
    parts = make_shards(graphs, args.strategy, args.sample_groups)
    log(f"{len(adjacency)} sensors, {graphs[1].num_nodes} mesh nodes")

    # The first 70% of the time trains, the next 10% chooses the epoch, and the last 20% tests. No window spans two.
    periods = speeds.tensor_split([int(0.7 * len(speeds)), int(0.8 * len(speeds))])
    training, validation, test = (x[:, parts.decoder.nodes].unfold(0, STEPS_IN + STEPS_OUT, 1) for x in periods)
    torch.manual_seed(args.seed)
    model = Forecaster(graphs, periods[0].mean().item(), periods[0].std().item())
    gtscale.sync_parameters(model, parts.mesh)
    train(model, training, validation, parts, args.epochs)

    test = test[:-1]  # T-GCN's scores leave out the last window.
    own = test[parts.decoder.samples]
    repeated = squared_error(own[..., STEPS_IN - 1, None], own, parts.decoder).sqrt()
    log(f"test RMSE {rmse(model, test, parts):.3f}, against {repeated:.3f} for repeating the last value")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
