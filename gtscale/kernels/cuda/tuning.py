"""The settings that decide speed and never results, beyond rounding; and the rules for their defaults."""

import os
from dataclasses import dataclass, fields
from typing import NamedTuple

from gtscale.errors import UserError

VARIABLE = "GTSCALE_CUDA_TUNING"

_SECTOR_BYTES = 32  # The least that a cache moves.
_L2_SHARE = 0.75  # The rest is left to what streams through.
_MIN_REUSE = 32  # Edges for each gathered row, below which copying a pass's rows costs more than it saves.


class Hardware(NamedTuple):
    multiprocessors: int
    l2_bytes: int


@dataclass(frozen=True)
class Tuning:
    """None leaves a setting to its rule."""

    short_degree: int = 64  # Rows with at most this many edges are packed several to a warp.
    hub_degree: int | None = None  # Rows with more are cut into segments.
    pass_heads: int | None = None  # The heads in one pass over the graph.
    in_flight: int | None = None  # The neighbours that a lane loads before it uses the first.

    def __post_init__(self) -> None:
        limits = {"short_degree": (0, 2**20), "hub_degree": (1, 2**20), "pass_heads": (1, 2**20), "in_flight": (1, 16)}
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise UserError(f"{VARIABLE}: {name} must be from {low} to {high:,}, not {value}")

    @classmethod
    def from_environment(cls) -> "Tuning":
        names, settings = [field.name for field in fields(cls)], {}
        for entry in filter(str.strip, os.environ.get(VARIABLE, "").split(",")):
            name, _, value = (part.strip() for part in entry.partition("="))
            if name not in names or not value.isdecimal():
                raise UserError(
                    f"{VARIABLE}: cannot read {entry.strip()!r}. Write whole numbers, as in "
                    f"'hub_degree=512,in_flight=2'. The settings are {', '.join(names)}."
                )
            settings[name] = int(value)
        return cls(**settings)

    def hub_degree_for(self, edges: int, hardware: Hardware) -> int:
        """No item should outlast the launch: about 32 warps share a multiprocessor, and each gets 8 turns."""
        return self.hub_degree or min(max(edges // (hardware.multiprocessors * 32 * 8), 128), 1024)

    def pass_heads_for(
        self, heads: int, head_bytes: int, edge_bytes: int, nodes: int, edges: int, hardware: Hardware
    ) -> int:
        """The most heads whose gathered rows stay in the L2 cache, or all of them if passes would not pay.

        An edge gathers `head_bytes` for each head from one of `nodes` rows, and reads `edge_bytes` anew in
        every pass.
        """
        if self.pass_heads is not None:
            return min(self.pass_heads, heads)
        fitting = int(_L2_SHARE * hardware.l2_bytes) // max(1, nodes * head_bytes)
        if not 0 < fitting < heads or edges < _MIN_REUSE * nodes:
            return heads
        fitting = 1 << fitting.bit_length() - 1
        return fitting if fitting * head_bytes >= max(_SECTOR_BYTES, 2 * edge_bytes) else heads
