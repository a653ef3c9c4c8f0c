"""The graph that the operators take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gtscale.kernels.csr import MAX_NODES, Csr, compress


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A fixed directed graph, which every operator and layer takes.

    Build it once with `from_edge_index`, since it keeps what the kernels derive from it. An edge `j -> i` lets `i`
    read from `j`. Duplicate edges count twice.

    Example:
        >>> import torch, gtscale
        >>> gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))
        Graph(num_nodes=3, num_edges=2, device='cpu')
    """

    csr: Csr

    @classmethod
    def from_edge_index(cls, edge_index: Tensor, num_nodes: int | tuple[int, int] | None = None) -> "Graph":
        """Build a graph from a list of edges in PyG's layout.

        Args:
            edge_index: The edges, as `[2, edges]` integers with the sources in the first row. They may be in any
                order, and edge tensors follow that order.
            num_nodes: The number of nodes, which is below `2**31`. It defaults to the largest id plus one. A pair
                `(sources, targets)` makes a bipartite graph.

        Returns:
            The graph, on the device of `edge_index`.

        Raises:
            ValueError: If `edge_index` has another shape or type, or an id is out of range.

        Example:
            >>> import torch, gtscale
            >>> bipartite = gtscale.Graph.from_edge_index(torch.tensor([[0, 4], [1, 1]]), num_nodes=(5, 2))
            >>> bipartite.num_nodes, bipartite.num_edges
            (2, 2)
        """
        edge_index = torch.as_tensor(edge_index)
        if edge_index.layout != torch.strided or edge_index.dim() != 2 or edge_index.shape[0] != 2:
            raise ValueError(f"edge_index must be a dense [2, edges] tensor, not {list(edge_index.shape)}")
        if edge_index.is_floating_point() or edge_index.dtype == torch.bool:
            raise ValueError(f"edge_index must hold integers, not {edge_index.dtype}")
        edge_index = edge_index.as_subclass(Tensor)
        if num_nodes is None:
            num_nodes = int(edge_index.max()) + 1 if edge_index.numel() else 0
        num_sources, num_targets = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
        _check_ids(edge_index[0], int(num_sources), "source")
        _check_ids(edge_index[1], int(num_targets), "target")
        return cls(compress(edge_index[0], edge_index[1], int(num_targets), int(num_sources)))

    @property
    def num_nodes(self) -> int:
        """The number of targets, which is the number of rows that an operator returns."""
        return self.csr.num_rows

    @property
    def num_edges(self) -> int:
        """The number of edges, duplicates included, which is the number of rows of an edge tensor."""
        return self.csr.num_edges

    @property
    def device(self) -> torch.device:
        """The device that holds the graph. An operator's tensors must be on it too."""
        return self.csr.offsets.device

    def to(self, device: torch.device | str) -> "Graph":
        """Return the graph on another device.

        Args:
            device: A device or its name, such as `"cuda"`.

        Returns:
            A new graph with the same edges. This one stays where it is.

        Example:
            >>> import torch, gtscale
            >>> gtscale.Graph.from_edge_index(torch.tensor([[0], [1]])).to("cpu").device
            device(type='cpu')
        """
        return Graph(self.csr.to(device))

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, device='{self.device}')"


def _check_ids(ids: Tensor, count: int, role: str) -> None:
    if not 0 <= count <= MAX_NODES:
        raise ValueError(f"num_nodes must be between 0 and {MAX_NODES:,}, not {count:,}")
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < count:
        edge = int(((ids < 0) | (ids >= count)).nonzero()[0])
        raise ValueError(f"edge {edge} has the {role} {int(ids[edge])}, but ids run from 0 to {count - 1}")
