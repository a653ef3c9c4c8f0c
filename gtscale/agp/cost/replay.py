"""A replay puts a plan's trace together with its shards, whose counts are the values of the trace's symbols."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gtscale.agp.cost.shard_sizes import Floats, ShardSizes
from gtscale.agp.plan import Plan
from gtscale.agp.trace.lookup import trace_of, variant_of
from gtscale.agp.trace.schema import Trace
from gtscale.agp.workload import Workload
from gtscale.partition.partition import PRUNE_BELOW

REMOTE_SYMBOLS = "fetched", "requested", "returned"
_LINE_BYTES = 128  # of a GPU's cache line


@dataclass(frozen=True, eq=False)
class Replay:
    """One step of a job under a plan, on ranks of one kind of device."""

    workload: Workload
    plan: Plan
    shards: ShardSizes
    device: str

    @cached_property
    def trace(self) -> Trace:
        trace = trace_of(self.workload, variant_of(self.workload, self.plan, self.device))
        return trace.with_depth(self.workload.config.model.layers, self.prunes)

    @cached_property
    def prunes(self) -> bool:
        """Whether the built-in model's last block skips work. Each node group decides, and the trace follows most."""
        return bool(np.median(self.shards.for_loss) < PRUNE_BELOW)

    @cached_property
    def symbols(self) -> dict[str, Any]:
        """Each symbol's value, as a number or for each rank. `trace/schema.py` says what they mean."""
        workload, plan, shards = self.workload, self.plan, self.shards
        of_groups = {
            "rows": shards.rows,
            "local": shards.local,
            "remote": shards.remote,
            "kept": shards.for_loss,
            "fetched": self._fetched(),
            "requested": np.zeros_like(shards.rows) if plan.all_gathers else shards.halo.sum(0),
            # Gloo sends point to point, so each other rank's part arrives whole.
            "group_copies": shards.source_rows,
            "returned": shards.source_rows * (plan.ranks - 1 if self.device == "cpu" else 1),
        }
        symbols: dict[str, Any] = {name: shards.of_ranks(counts) for name, counts in of_groups.items()}
        symbols |= workload.model_symbols(plan.head_groups)
        row_bytes = symbols["own_heads"] * symbols["dim"] * workload.element_bytes
        reads_every_row = workload.built_in and not (self.prunes or workload.has_typed_layer)
        return symbols | {
            "nodes": shards.nodes,
            "loss_nodes": shards.nodes if reads_every_row else shards.loss_nodes,
            "copies": shards.nodes if shards.copies is None else shards.copies,
            "labelled": shards.nodes * shards.labelled_share,
            "own": shards.nodes / np.maximum(symbols["rows"], 1),
            "pruned": self.prunes,
            "directed": not workload.undirected or plan.node_groups > 1 or workload.has_typed_layer,
            "packs": self.device == "cuda" and row_bytes < _LINE_BYTES,
        }

    def _fetched(self) -> Floats:
        """Return the rows in each node group's receive buffer. NCCL gathers equal shapes, its own rows among them."""
        rows = self.shards.source_rows
        if not self.plan.all_gathers:
            return self.shards.halo.sum(1)
        return rows.sum() - rows if self.device == "cpu" else np.full(len(rows), len(rows) * rows.max())
