"""Measure an axis of samples beside the two ways to do without one, forward + backward.

Those are a loop over the samples, and one graph that holds a copy of the edges for each sample.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gtscale
from experiments.support.harness import argument_parser, data_folder, median_seconds, processor, report

WIDTH, HEADS = 32, 4
SAMPLES = {"los-loop": 64, "tolokers": 8}


def read_edges(name: str) -> Tensor:
    folder = data_folder() / "graphs" / name
    if name == "los-loop":
        return torch.from_numpy(np.loadtxt(folder / "los_adj.csv", delimiter=",")).nonzero().T
    edges = torch.from_numpy(np.load(folder / "tolokers.npz")["edges"].T).long()
    return torch.cat([edges, edges.flip(0)], 1)


def compare(name: str, samples: int, has_bias: bool) -> dict[str, Any]:
    """Return the time of each way, after checking that they give the same gradient."""
    edges = read_edges(name)
    nodes, conv = int(edges.max()) + 1, gtscale.nn.TransformerConv(WIDTH, WIDTH // HEADS, HEADS)
    graph = gtscale.Graph.from_edge_index(edges)
    copies = gtscale.Graph.from_edge_index(torch.cat([edges + i * nodes for i in range(samples)], 1))
    x = torch.randn(samples, nodes, WIDTH, requires_grad=True)
    bias = torch.randn(graph.num_edges, HEADS, requires_grad=True)

    def layer(x: Tensor, on: gtscale.Graph) -> Tensor:
        if not has_bias:
            return conv(x, on)
        q = x.unflatten(-1, (HEADS, -1))
        return gtscale.attention(q, q, q, on, bias=bias if on is graph else bias.repeat(samples, 1))

    def step(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(forward().square().mean(), x)[0]

    ways = {
        "axis": step(lambda: layer(x, graph)),
        "loop": step(lambda: torch.stack([layer(each, graph) for each in x])),
        "copies": step(lambda: layer(x.flatten(0, 1), copies)),
    }
    expected, *others = (way() for way in ways.values())
    for found in others:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    row = {"graph": name, "samples": samples, "work": "attention with a bias" if has_bias else "TransformerConv"}
    return row | {f"{label}, ms": 1e3 * median_seconds(way) for label, way in ways.items()}


def main() -> None:
    args = argument_parser(__doc__, "results/samples.csv").parse_args()
    print(f"width {WIDTH}, {HEADS} heads, fp32 ({processor()}, {torch.get_num_threads()} threads)")
    report([compare(*case, has_bias) for case in SAMPLES.items() for has_bias in (False, True)], args.out)


if __name__ == "__main__":
    main()
