"""This benchmark times the backend's kernels over edges, on uniform random graphs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from gtscale.agp.cluster.schema import KernelSample, KernelShape
from gtscale.agp.cost.sparse import UNROLLED_DIM, row_bytes
from gtscale.agp.profiler.timer import SHORTEST, Timer, head_start
from gtscale.kernels.backend import AttentionGradients, AttentionInputs, AttentionOutputs, DropoutSpec
from gtscale.kernels.csr import Csr
from gtscale.kernels.dispatch import backend_for
from gtscale.kernels.layout import side_by_side

_LOW_DEGREE = 4
_IN_CACHE = (1024, _LOW_DEGREE), (256, 96)  # the nodes and degree of the two graphs of a shape's first sample
_LARGEST_WORKING_SET, _MOST_NODES = 2**27, 2**18  # on a CPU; past its caches an edge's time is flat
_LAUNCHING_SECONDS = 0.005  # in which the host can queue every pass of a kernel
_FUSED = "attention", "attention_backward", "additive", "additive_backward"

# The default profile of a CPU follows these shapes out of the cache. Heads of 16 or 32 would understate most misses.
USUAL_SWEEPS = [
    *(KernelShape(kernel, "fp32", False, *heads) for kernel in _FUSED for heads in ((2, 24), (8, 24))),
    KernelShape("additive_backward", "fp32", True, 4, 16),
    *(KernelShape("spmm", "fp32", False, 1, dim) for dim in (64, 512)),
]


def usual_shapes(lanes: int) -> list[KernelShape]:
    """Return shapes among which that of every pass of a CPU kernel can be interpolated. See `cost/sparse.py`."""
    with_tail = lanes // 2, 3 * lanes // 2, 9 * lanes // 2, 33 * lanes // 2
    dims = sorted({*with_tail, lanes, UNROLLED_DIM, 32, 64, 128, 512})
    groups = [2**power for power in range(lanes.bit_length())]
    every = [(heads, dim) for heads, dim in product(groups, dims) if heads * dim <= 512]
    few = [(heads, dim) for heads, dim in every if heads in (1, 8, groups[-1]) and dim in (lanes // 2, 16, 32, 512)]
    one_head = [(heads, dim) for heads, dim in every if heads == 1]
    families = [
        *((kernel, "fp32", drops, 0, every) for kernel in _FUSED for drops in (False, True)),
        *((kernel, "bf16", False, 0, few) for kernel in _FUSED),
        *((kernel, "fp32", True, 8, few) for kernel in _FUSED),
        *(("spmm", precision, False, 0, one_head) for precision in ("fp32", "bf16")),
        ("spmm", "fp32", True, 0, sorted({*few, *one_head})),
        ("sddmm", "fp32", False, 0, few),
        *((kernel, "fp32", False, 0, [(g, 1) for g in groups]) for kernel in ("edge_softmax", "edge_softmax_backward")),
    ]
    return [
        KernelShape(kernel, precision, edge_tensors, heads, dim, edge_features)
        for kernel, precision, edge_tensors, edge_features, sizes in families
        for heads, dim in sizes
    ]


class KernelBenchmark:
    """Takes samples of up to `most_nodes` nodes, and keeps the random graphs, which shapes share."""

    def __init__(self, timer: Timer, most_nodes: int = 2**31) -> None:
        self._timer, self._most_nodes = timer, min(most_nodes, timer.scale * _MOST_NODES)
        self._graphs: dict[tuple[int, int], Csr] = {}
        self._noise = torch.rand(2**16, generator=torch.Generator().manual_seed(0)).sub_(0.5).to(timer.device)

    def in_cache(self, shape: KernelShape) -> KernelSample:
        """Time the kernel on graphs whose rows fit the cache."""
        return self._sample(shape, *((nodes * self._timer.scale, degree) for nodes, degree in _IN_CACHE))

    def sweep(self, shape: KernelShape) -> Iterator[KernelSample]:
        """Time the kernel on ever more nodes."""
        timer = self._timer
        yield self.in_cache(shape)
        most_bytes = min(timer.scale * _LARGEST_WORKING_SET, timer.memory_bytes // 8)
        nodes, seconds = 4096 * timer.scale, 0.0
        while nodes <= min(self._most_nodes, most_bytes / row_bytes(shape)) and seconds < timer.budget.longest_sparse:
            degree = min(max(timer.scale * timer.budget.edges // nodes, 12), 128)
            yield (sample := self._sample(shape, (nodes, _LOW_DEGREE), (nodes, degree)))
            nodes *= 2 if nodes * row_bytes(shape) > timer.scale * 2**22 else 4
            seconds = 12 * nodes * sample.per_edge

    def _sample(self, shape: KernelShape, low: tuple[int, int], high: tuple[int, int]) -> KernelSample:
        """Two degrees tell an edge's time from a row's. A graph of one node shows what the call itself takes."""
        graphs = [self.graph(*size) for size in ((1, 1), low, high)]
        call = self.kernel(shape, max(low[0], high[0]), graphs[2].num_edges)
        runs = [partial(call, graph) for graph in graphs]
        runs[1]()
        if shape.kernel.endswith("backward"):
            graphs[2].transposed(shape.edge_tensors)
        runs[0]()
        bare, *seconds = self._timer.slowest([self._seconds(run) for run in runs])
        sparse_row, dense_row = np.maximum(np.array(seconds) - bare, np.array(seconds) / 2) / [low[0], high[0]]
        per_edge = max(dense_row - sparse_row, dense_row / 4) / (high[1] - low[1])
        per_row = max(sparse_row - low[1] * per_edge, SHORTEST)
        return KernelSample(shape=shape, nodes=high[0], per_edge=per_edge, per_row=per_row)

    def _seconds(self, run: Callable[[], None]) -> float:
        if self._timer.device.type == "cuda":  # Its first call on a graph schedules the rows, and may compile.
            run()
            head_start(self._timer.device, _LAUNCHING_SECONDS)
        return self._timer.clock(run)[0]

    def kernel(self, shape: KernelShape, most_nodes: int, most_edges: int) -> Callable[[Csr], None]:
        """Return a function that calls the kernel on any graph of up to this size."""
        storage, head = torch.bfloat16 if shape.precision == "bf16" else torch.float32, (shape.heads, shape.dim)
        run = getattr(backend_for(self._timer.device, storage), shape.kernel.replace("additive", "attention"))
        if shape.kernel.startswith(("attention", "additive")):
            operands = self._attention_operands(shape, storage, most_nodes, most_edges)
            return lambda csr: run(csr, *operands(csr))
        x, y = (self._random(most_nodes, *head).to(storage) for _ in range(2))
        on_edges = [self._random(most_edges, shape.heads) for _ in range(3)]

        def call(csr: Csr) -> None:
            (a, b, c), rows, columns = (e[: csr.num_edges] for e in on_edges), x[: csr.num_rows], y[: csr.num_rows]
            arguments = {
                "spmm": (a if shape.edge_tensors else None, columns, rows),
                "sddmm": (rows, columns, a),
                "edge_softmax": (a, b),
                "edge_softmax_backward": (a, b, c),
            }
            run(csr, *arguments[shape.kernel])

        return call

    def _attention_operands(
        self, shape: KernelShape, storage: torch.dtype, nodes: int, edges: int
    ) -> Callable[[Csr], list[object]]:
        is_additive, heads, features = shape.kernel.startswith("additive"), shape.heads, shape.edge_features
        score, value = (heads, 1 if is_additive else shape.dim), (heads, shape.dim)
        key = torch.zeros((), dtype=torch.int64, device=self._timer.device)
        drops = shape.edge_tensors and not features
        dropout = DropoutSpec(0.2, key, torch.arange(edges, device=key.device), 0) if drops else None

        def queries_keys_and_values() -> list[Tensor]:
            if is_additive:
                return [self._random(nodes, *size).to(storage) for size in (score, score, value)]
            q, joined = (self._random(nodes, count * heads * shape.dim).to(storage) for count in (1, 2))
            return [q.view(nodes, *score), *side_by_side(joined, [score, value])]

        def for_edge_features() -> Tensor | None:
            return self._random(nodes, heads, features) if features else None

        read = [*queries_keys_and_values(), for_edge_features()]
        edge_attr = self._random(edges, features) if features else None
        results = [self._random(nodes, *value), for_edge_features(), self._random(nodes, heads).add_(3)]
        gradients = []
        if shape.kernel.endswith("backward"):
            of_results = self._random(nodes, *value).to(storage), for_edge_features()
            gradients = [*of_results, *queries_keys_and_values(), for_edge_features(), None]

        def operands(csr: Csr) -> list[object]:
            def cut(tensors: list[Tensor | None]) -> list:
                return [None if x is None else x[: csr.num_rows] for x in tensors]

            q, k, v, edge_query = cut(read)
            attr = None if edge_attr is None else edge_attr[: csr.num_edges]
            inputs = AttentionInputs(q, k, v, 0.25, 0.2 if is_additive else None, edge_query, attr, None, dropout)
            found: list[object] = [inputs, AttentionOutputs(*cut(results))]
            return [*found, AttentionGradients(*cut(gradients))] if gradients else found

        return operands

    def graph(self, nodes: int, degree: int) -> Csr:
        """Return a uniform random graph with this mean degree."""
        if (nodes, degree) not in self._graphs:
            random = np.random.default_rng(nodes)
            offsets = np.append(0, random.multinomial(nodes * degree, np.full(nodes, 1 / nodes)).cumsum())
            sources = random.integers(nodes, size=nodes * degree, dtype=np.int32)
            csr = Csr(torch.from_numpy(offsets), torch.from_numpy(sources), None, nodes)
            self._graphs[nodes, degree] = csr.to(self._timer.device)
        return self._graphs[nodes, degree]

    def _random(self, *shape: int) -> Tensor:
        """Repeat a few random numbers, which is much faster than drawing them all."""
        count = int(np.prod(shape))
        return self._noise.repeat(-(-count // len(self._noise)))[:count].view(shape)
