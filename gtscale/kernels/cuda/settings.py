"""The settings that decide a sparse kernel's speed, and the rules that give their defaults for a workload."""

import os
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from gtscale.errors import UserError
from gtscale.kernels.csr import Csr
from gtscale.kernels.cuda.cache_lines import LINE_BYTES
from gtscale.kernels.cuda.variant import Variant

VARIABLE = "GTSCALE_CUDA_TUNING"
LIMITS = {
    "short_degree": (0, 2**20),
    "hub_degree": (1, 2**20),
    "pass_heads": (1, 2**20),
    "in_flight": (1, 16),
    "pack_rows": (0, 1),
}

# On an H100, a pass that gathers half a cache line for an edge takes almost as long as one that gathers a whole line.
MIN_PASS_BYTES = LINE_BYTES
_PASS_L2_SHARE = 1.25  # On an H100, passes still paid when their rows outgrew the L2 cache by this factor.
_PACKING_L2_SHARE = 0.375  # Rows that fill less of the L2 cache stay in it however they lie, so no copy can pay.
_MIN_REUSE = 32  # Edges for each gathered row, below which copying a pass's rows costs more than it saves.
_MIN_PACKING_REUSE = 8  # The same for a copy that only saves cache lines,
_MIN_PACKING_GAIN = 0.25  # and the share of the lines that it must save.
_INDEX_BYTES = 4
_EDGE_TENSOR_BYTES = 72  # An edge id, and the least that a scattered access moves from memory.


class GpuSize(NamedTuple):
    """What the rules need to know of a GPU."""

    multiprocessors: int
    l2_bytes: int


@dataclass(frozen=True)
class Tuning:
    """The settings of the sparse CUDA kernels. They change the speed, and results only by rounding.

    A setting that is None is left to a rule, which looks at the graph and the GPU.

    Args:
        short_degree: Rows with at most this many edges are packed several to a warp. From 0 to `2**20`.
        hub_degree: Rows with more edges are cut into segments, which get a warp each. From 1 to `2**20`.
        pass_heads: The number of heads in one pass over the graph. With fewer, their rows may stay in the L2 cache.
        in_flight: The number of neighbours that a lane loads before it uses the first. From 1 to 16.
        pack_rows: 1 copies the rows that an edge gathers side by side wherever that could help, and 0 never does.

    Example:
        >>> from gtscale.kernels.cuda import Tuning
        >>> Tuning(hub_degree=512, pass_heads=2).given()
        {'hub_degree': 512, 'pass_heads': 2}
    """

    short_degree: int | None = None
    hub_degree: int | None = None
    pass_heads: int | None = None
    in_flight: int | None = None
    pack_rows: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            low, high = LIMITS[name]
            if not low <= value <= high:
                raise UserError(f"{VARIABLE}: {name} must be from {low} to {high:,}, not {value}. Correct it.")

    @classmethod
    def from_environment(cls) -> "Tuning":
        """Return the settings that `GTSCALE_CUDA_TUNING` gives, as in `hub_degree=512,in_flight=2`."""
        names, settings = [field.name for field in fields(cls)], {}
        for entry in filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(","))):
            name, _, value = (part.strip() for part in entry.partition("="))
            if name in names and value.isdecimal():
                settings[name] = int(value)
            elif entry != "off":
                raise UserError(
                    f"{VARIABLE}: cannot read {entry!r}. Write 'off', or whole numbers, as in "
                    f"'hub_degree=512,in_flight=2'. The settings are {', '.join(names)}."
                )
        return cls(**settings)

    def given(self) -> dict[str, int]:
        """Return the settings that are not left to their rules."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def short_degree_for(self, teams: int) -> int:
        """Return the most edges that a row may have and still share a warp with other rows.

        A row that has a warp to itself leaves teams idle in its last step, so it should take several steps.
        """
        return max(64, 16 * teams) if self.short_degree is None else self.short_degree

    def hub_degree_for(self, edges: int, hardware: GpuSize) -> int:
        """Return the most edges that a row may have and not be cut into segments.

        No item should outlast the launch: about 32 warps share a multiprocessor, and each gets 8 turns.
        """
        return self.hub_degree or min(max(edges // (hardware.multiprocessors * 32 * 8), 128), 1024)

    def pass_heads_for(
        self, heads: int, head_bytes: int, edge_bytes: int, nodes: int, edges: int, hardware: GpuSize
    ) -> int:
        """Return the most heads whose gathered rows about fit the L2 cache, or all of them if passes would not pay.

        An edge gathers `head_bytes` for each head from one of `nodes` rows, and reads `edge_bytes` anew in
        every pass.
        """
        if self.pass_heads is not None:
            return min(self.pass_heads, heads)
        fitting = int(_PASS_L2_SHARE * hardware.l2_bytes) // max(1, nodes * head_bytes)
        if fitting >= heads or edges < _MIN_REUSE * nodes:
            return heads
        fitting = 2 ** fitting.bit_length() // 2  # This rounds down to a power of two, and leaves 0 as it is.
        return fitting if fitting * head_bytes >= max(MIN_PASS_BYTES, 2 * edge_bytes) else heads

    def may_pack(self, row_bytes: int, nodes: int, edges: int, hardware: GpuSize) -> bool:
        """Return whether to consider copying the gathered rows side by side, which can save cache lines.

        The copy can pay only when the rows outgrow the cache and each is gathered many times.
        """
        if self.pack_rows is not None:
            return bool(self.pack_rows)
        return nodes * row_bytes > _PACKING_L2_SHARE * hardware.l2_bytes and edges >= _MIN_PACKING_REUSE * nodes

    def saves_enough(self, lines_in_place: float, lines_when_packed: int) -> bool:
        """Return whether packing saves enough cache lines to repay the copy."""
        gain = 1 - lines_when_packed / lines_in_place
        return gain > 0 if self.pack_rows else gain >= _MIN_PACKING_GAIN


class KernelCall(NamedTuple):
    """What one sparse kernel is asked to do, as far as that decides which settings suit it."""

    kernel: str
    variant: Variant  # for all the heads at once
    csr: Csr  # the graph whose rows the kernel walks
    reads_edge_tensors: bool

    @property
    def head_bytes(self) -> int:
        """The bytes that an edge gathers for each head."""
        variant = self.variant
        if variant.gatv2 and self.kernel != "backward_columns":  # The values are the keys.
            return variant.key.dim * variant.storage.itemsize
        return (variant.key.dim + variant.value.dim) * variant.storage.itemsize

    def variant_under(self, tuning: Tuning, hardware: GpuSize) -> Variant:
        """Return the variant that one pass over the graph runs."""
        heads, csr = self.variant.heads, self.csr
        if self.head_bytes:  # Without gathered rows, passes have nothing to keep in the cache.
            edge_bytes = _INDEX_BYTES + (_EDGE_TENSOR_BYTES if self.reads_edge_tensors else 0)
            heads = tuning.pass_heads_for(heads, self.head_bytes, edge_bytes, csr.num_columns, csr.num_edges, hardware)
        return replace(self.variant, heads=heads, wanted_in_flight=tuning.in_flight)
