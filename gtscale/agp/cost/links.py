"""This model prices what a link job does between its model's forward and backward passes, which no trace holds.

A rank draws negatives for its share of the step's links, fetches one embedding for each distinct end, and decodes the
pairs in chunks, once in each direction. Links are dealt out by their sources' ids, so all ranks have about as many.
"""

from dataclasses import dataclass
from math import expm1

from gtscale.agp.cost.edge_sample import Floats
from gtscale.agp.trace.schema import DenseCall
from gtscale.agp.workload import Workload
from gtscale.registry.tasks import LINK_CHUNK_PAIRS, LINK_ROUND_PAIRS

# The bytes of ids that a step keeps, and those that it moves to hash, search and renumber them.
_PAIR_BYTES, _MOVED_FOR_A_PAIR, _MOVED_FOR_A_LINK = 40, 800, 40
_KEPT_FOR_AN_EDGE, _KEPT_FOR_A_LINK = 9, 32  # An edge has its link's id, and a link its ends, id and cell.
# The tensors of pairs × width that a decoder holds for one chunk, and the passes that it makes over such tensors.
_CHUNK_TENSORS, _CHUNK_PASSES = {"dot": 4, "mlp": 8}, {"dot": 15, "mlp": 30}


@dataclass(frozen=True)
class LinkCosts:
    """One rank's share of the links of a step. All figures are 0 for a job on nodes."""

    workload: Workload
    ranks: int

    @property
    def pairs(self) -> float:
        """The links that a step scores, and their negatives."""
        train = self.workload.config.train
        return train.link_share * self.workload.training_links * (1 + train.negatives) / self.ranks

    @property
    def fetched_bytes(self) -> float:
        """The bytes of the embeddings that a step reads."""
        negatives = self.workload.config.train.negatives
        return self._table_bytes(self.pairs * (2 + negatives) / (1 + negatives))

    @property
    def peak_bytes(self) -> float:
        """The bytes that scoring adds to the model's own."""
        if not self.pairs:
            return 0
        chunk = _CHUNK_TENSORS[self._decoder] * min(self.pairs, LINK_CHUNK_PAIRS) * self._row_bytes
        return 2 * self.fetched_bytes + _PAIR_BYTES * self.pairs + chunk

    @property
    def evaluation_bytes(self) -> float:
        """The peak of scoring the held-out links, at which the model holds only its outputs."""
        workload = self.workload
        pairs = min(workload.held_out_links * (1 + workload.config.train.eval_negatives) / self.ranks, LINK_ROUND_PAIRS)
        return 2 * self._table_bytes(pairs) + _PAIR_BYTES * pairs

    def kept_bytes(self, edges: Floats) -> Floats | float:
        """Return the bytes that a rank with so many edges keeps from step to step."""
        return _KEPT_FOR_AN_EDGE * edges + _KEPT_FOR_A_LINK * self._own_links if self.pairs else 0

    def calls(self) -> list[DenseCall]:
        """Return the work of a step, as calls that a profile can price."""
        chunks, pairs = -(-int(self.pairs) // LINK_CHUNK_PAIRS), min(self.pairs, LINK_CHUNK_PAIRS)
        rows, ids = pairs * self._row_bytes, _MOVED_FOR_A_PAIR * self.pairs + _MOVED_FOR_A_LINK * self._own_links
        calls = [
            DenseCall("index_select", "fp32", 1, str(ids), "0"),
            DenseCall("index_select", "fp32", 4, str(2 * self.fetched_bytes), "0"),
            DenseCall("index_select", "fp32", _CHUNK_PASSES[self._decoder] * chunks, str(rows), "0"),
        ]
        if weights := self.workload.decoder_weights:  # The forward pass runs twice, and the backward one costs double.
            calls.append(DenseCall("mm", "fp32", 4 * chunks, str(2 * rows), str(2 * pairs * weights)))
        return calls

    @property
    def _decoder(self) -> str:
        return self.workload.config.model.decoder

    @property
    def _own_links(self) -> float:
        return self.workload.training_links * (2 if self.workload.links_are_symmetric else 1) / self.ranks

    @property
    def _row_bytes(self) -> int:
        return 4 * self.workload.config.model.link_width

    def _table_bytes(self, ends: float) -> float:
        """Return the bytes of the distinct nodes among so many random ends."""
        nodes = self.workload.size.nodes
        return -nodes * expm1(-ends / nodes) * self._row_bytes
