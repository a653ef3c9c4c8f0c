"""Packs the arguments of a compiled variant, and launches it over some of the heads at a time."""

import warnings
from ctypes import c_int32
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gtscale.kernels import hashing
from gtscale.kernels.backend import AttentionInputs, DropoutSpec
from gtscale.kernels.csr import Csr
from gtscale.kernels.cuda import arguments, cache_lines
from gtscale.kernels.cuda.arguments import Argument, Array
from gtscale.kernels.cuda.driver import Driver
from gtscale.kernels.cuda.schedule import schedule_of
from gtscale.kernels.cuda.settings import Tuning
from gtscale.kernels.cuda.variant import BLOCK_THREADS, WARP, Variant, ceil_div, strides

_MAX_GATHER_STRIDE = 2**32  # Rows that lie further apart are copied together too.


@dataclass(frozen=True)
class Program:
    """A variant loaded on a GPU."""

    driver: Driver
    variant: Variant
    kernels: dict[str, Any]
    tuning: Tuning

    def launch(self, name: str, blocks: int, *values: Argument) -> None:
        if blocks:
            self.driver.launch(self.kernels[name], blocks, values)

    def address(self, x: Tensor | None) -> int | None:
        if x is None:
            return None
        if x.device != self.driver.device:  # A stray pointer would end the process's use of the GPU.
            raise ValueError(f"a kernel on {self.driver.device} was given a tensor on {x.device}")
        return x.data_ptr()

    def array(self, x: Tensor | None) -> Array:
        return Array() if x is None else Array(self.address(x), *strides(x))

    def dropout_spec(self, spec: DropoutSpec | None, first: int = 0) -> arguments.DropoutSpec:
        if spec is None:
            return arguments.DropoutSpec()
        threshold, gain = hashing.threshold(spec.rate), 1 / (1 - spec.rate)
        key, ids = self.address(spec.key), self.address(spec.ids)
        return arguments.DropoutSpec(key, ids, threshold, spec.first_channel + first, gain)


class Pass:
    """One pass over a graph's rows for the heads from `first` to `stop`. The kernels see no other heads.

    It keeps the memory that its arguments point to, so it must live until its launches are queued.
    """

    def __init__(self, program: Program, csr: Csr, first: int, stop: int) -> None:
        self.program, self.first, self.stop = program, first, stop
        self._alive: list[Tensor] = []
        self._partials: list[tuple[Tensor, list[Tensor]]] = []
        self._edges, tuning = csr.num_edges, program.tuning
        hub_degree = tuning.hub_degree_for(csr.num_edges, program.driver.hardware)
        plan = schedule_of(csr, tuning.short_degree_for(program.variant.teams), hub_degree)
        tensors = csr.indices, csr.edge_ids, plan.items, plan.hubs, plan.hub_of
        counts = plan.num_segments, plan.first_short, plan.items.shape[0], plan.hubs.shape[0], stop - first
        self.walk = arguments.Walk(*map(program.address, tensors), *counts)

    def array(self, x: Tensor | None) -> Array:
        """Describe this pass's heads of `x` to a kernel."""
        return self.program.array(None if x is None else self._heads_of(x))

    def arrays(self, *tensors: Tensor | None) -> list[Array]:
        return [self.array(x) for x in tensors]

    def gathered(self, *tensors: Tensor | None) -> list[Array]:
        """Describe tensors of which an edge gathers one row each, after copying them side by side if that pays.

        Either all of them are given, or none.
        """
        given = [x for x in tensors if x is not None]
        if not given or not self._should_pack(given):
            return self.arrays(*tensors)
        try:
            return [self._keep(x) for x in cache_lines.pack([self._heads_of(x) for x in given])]
        except torch.OutOfMemoryError:  # The search chose this copy in the first layer, when most memory was free.
            if _too_far_apart(given):
                raise
            warnings.warn("the GPU has no room to pack the rows that edges gather, so this is slower", stacklevel=1)
            return self.arrays(*tensors)

    def scratch(self, rows: int, dim: int) -> Array:
        return self._keep(self.program.driver.scratch(rows, self.walk.heads, dim)) if rows else Array()

    def target(self, x: Tensor | None, rounded: Tensor | None = None) -> arguments.Target:
        """Describe an output that is summed over edges. `merge` completes its hubs, and those of `rounded`."""
        if x is None or not self.walk.num_segments:
            return arguments.Target(self.array(x))
        partial = self.program.driver.scratch(self.walk.num_segments, self.walk.heads, x.shape[2])
        self._partials.append((partial, [x] if rounded is None else [x, rounded]))
        return arguments.Target(self.array(x), self.program.array(partial))

    def attention(
        self, inputs: AttentionInputs, q: Array, k: Array, v: Array, edge_query: Array
    ) -> arguments.Attention:
        return arguments.Attention(
            q,
            k,
            v,
            edge_query,
            self.program.array(inputs.edge_attr),
            *self.arrays(inputs.att, inputs.bias),
            self.program.address(inputs.edge_mask),
            self.program.dropout_spec(inputs.dropout, self.first),
            inputs.scale if inputs.negative_slope is None else inputs.negative_slope,
        )

    def run(self, name: str, *values: Argument) -> None:
        walk, variant = self.walk, self.program.variant
        warps = walk.first_short + ceil_div(walk.num_items - walk.first_short, variant.teams)
        blocks = ceil_div(warps, BLOCK_THREADS // WARP) * ceil_div(walk.heads, variant.team_heads)
        self.program.launch(name, blocks, walk, *values)

    def keep_only_segments(self) -> None:
        self.walk.first_short = self.walk.num_items = self.walk.num_segments

    def merge(self, parts: Array | None = None, lse: Tensor | None = None) -> None:
        """Finish the hubs of every target: as plain sums, or as softmax-weighted ones given its `parts`."""
        # The kernel has an output of each of these types, and fills those that it is given.
        types = torch.float32, self.program.variant.storage, self.program.variant.result
        for partial, wholes in self._partials:
            dim, outs = partial.shape[2], [Array()] * len(types)
            for whole in wholes:
                outs[types.index(whole.dtype)] = self.array(whole)
            blocks = ceil_div(self.walk.num_hubs * self.walk.heads * dim, BLOCK_THREADS)
            softmax = parts or Array(), self.array(lse)
            self.program.launch("merge", blocks, self.walk, self.program.array(partial), c_int32(dim), *outs, *softmax)
            lse = None  # The first launch has filled it.

    def _should_pack(self, tensors: list[Tensor]) -> bool:
        tuning, (nodes, heads, _) = self.program.tuning, tensors[0].shape
        if _too_far_apart(tensors):
            return True
        if heads == self.program.variant.heads:
            size = sum(map(cache_lines.row_bytes, tensors))
            if not tuning.may_pack(size, nodes, self._edges, self.program.driver.hardware):
                return False
            return tuning.saves_enough(cache_lines.lines_in_place(tensors), cache_lines.lines_when_packed(tensors))
        if tuning.pack_rows is not None:
            return bool(tuning.pack_rows)
        # A pass is meant to stay in the cache, which allots whole lines: strips that fill only part of one waste it.
        strips = [self._heads_of(x) for x in tensors]
        return cache_lines.lines_in_place(strips) * cache_lines.LINE_BYTES > sum(map(cache_lines.row_bytes, strips))

    def _heads_of(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == self.walk.heads else x[:, self.first : self.stop]

    def _keep(self, x: Tensor) -> Array:
        self._alive.append(x)
        return self.program.array(x)


def _too_far_apart(tensors: list[Tensor]) -> bool:
    return any(strides(x)[0] >= _MAX_GATHER_STRIDE for x in tensors)
