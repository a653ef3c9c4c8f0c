"""A data sheet is a few YAML lines from a vendor's page. It describes any GPU, and all that follows is estimated."""

from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from gtscale.agp.cluster.schema import Cluster, Collective, Compute, Curve, Hardware, Ratings
from gtscale.config.document import MAX_BYTES, Document
from gtscale.errors import UserError
from gtscale.units import parse_bandwidth, parse_count, parse_flops, parse_size

VERSION = 1

# These are rounded from the timings behind the presets: the shares of a quoted bandwidth that large transfers
# attain, and the seconds that a collective takes to start, and then for each rank.
_ATTAINED_LINK, _ATTAINED_NETWORK = 0.7, 0.9
_START_SECONDS, _RANK_SECONDS, _RANK_SECONDS_ACROSS_HOSTS = 1e-5, 1e-6, 5e-6


class _Figure(NamedTuple):
    """How a key's value is read. A value beyond the bounds is taken for a mistake in its unit."""

    parse: Callable[[str, str], float]
    least: str
    most: str
    example: str


_FIGURES = {
    "memory": _Figure(parse_size, "1GB", "4TB", "80GB"),
    "memory_bandwidth": _Figure(parse_bandwidth, "20GB/s", "100TB/s", "3.35TB/s"),
    "fp32": _Figure(parse_flops, "0.1 TFLOP/s", "5 PFLOP/s", "67 TFLOP/s"),
    "bf16": _Figure(parse_flops, "0.1 TFLOP/s", "100 PFLOP/s", "989 TFLOP/s"),
    "gpus_per_host": _Figure(parse_count, "1", "1024", "8"),
    "link_bandwidth": _Figure(parse_bandwidth, "1GB/s", "50TB/s", "900GB/s"),
    "network_bandwidth": _Figure(parse_bandwidth, "10Mb/s", "10Tb/s", "400Gb/s"),
}
_KEYS = ["version", "name", *_FIGURES]


def is_data_sheet(path: Path) -> bool:
    """Tell whether a file is meant as a data sheet: it is named as YAML, and is not a profile under such a name."""
    with suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() in (".yaml", ".yml") and b'"format_version"' not in file.read(MAX_BYTES)
    return False


def read_data_sheet(path: Path) -> Cluster:
    """Return the profile that a data sheet implies."""
    sheet = Document.read(path)
    _check_keys(sheet)
    name = _text(sheet, "name", "NVIDIA A40")
    memory, bandwidth, fp32, bf16 = (_figure(sheet, key) for key in ("memory", "memory_bandwidth", "fp32", "bf16"))
    gpus = int(_figure(sheet, "gpus_per_host"))
    link = _figure(sheet, "link_bandwidth") if gpus > 1 or "link_bandwidth" in sheet.values else None
    network = _figure(sheet, "network_bandwidth") if "network_bandwidth" in sheet.values else None
    if bf16 < fp32:
        raise UserError(f"{sheet.place(('bf16',))}: bf16 is slower than fp32. Check both figures and their units.")

    sources = [f"compute: estimated from the data sheet of the {name} ({path.name})"]
    if link and gpus > 1:
        sources.append(f"collectives in a host: estimated from {link / 2e9:,.4g} GB/s each way for each GPU")
    if network:
        sources.append(f"collectives across hosts: estimated from {network / 1e9:,.4g} GB/s each way for each GPU")
    return Cluster(
        hardware=Hardware(device="cuda", name=name, memory_bytes=round(memory), ranks_per_host=gpus, ranks=gpus),
        sources=sources,
        curves=estimated_curves(gpus, link, network),
        compute=Compute(ratings=Ratings(memory_bytes_per_second=bandwidth, fp32_flops=fp32, bf16_flops=bf16)),
    )


def estimated_curves(gpus: int, link: float | None, network: float | None) -> list[Curve]:
    """Return curves for hosts of `gpus` GPUs, from which other collectives and group sizes can be read.

    Both bandwidths are one GPU's, as vendors quote them: `link` adds up the two directions, and `network` does not.
    """
    curves, within = [], float("inf")
    if link and gpus > 1:
        within = _ATTAINED_LINK * link / 2
        curves += [_line("all_gather", ranks, 1, (ranks - 1) / ranks / within) for ranks in sorted({2, gpus})]
    if network:
        across = _ATTAINED_NETWORK * network
        for hosts in (2, 1024):
            ranks = hosts * gpus
            # A ring enters a host through all its adapters at once. In an all-to-all, each GPU has only its own.
            curves.append(_line("all_gather", ranks, hosts, (ranks - 1) / ranks / min(within, gpus * across)))
            curves.append(_line("all_to_all", ranks, hosts, (hosts - 1) / hosts / min(within, across)))
    return curves


def _line(kind: Collective, ranks: int, hosts: int, seconds_a_byte: float) -> Curve:
    latency = _START_SECONDS + ranks * (_RANK_SECONDS if hosts == 1 else _RANK_SECONDS_ACROSS_HOSTS)
    sizes = [1, 2**40]
    seconds = [latency + size * seconds_a_byte for size in sizes]
    return Curve(collective=kind, ranks=ranks, hosts=hosts, bytes=sizes, seconds=seconds, estimated=True)


def _check_keys(sheet: Document) -> None:
    """Refuse another version of the format, and unknown keys."""
    if (version := sheet.values.get("version", str(VERSION))) != str(VERSION):
        raise UserError(
            f"{sheet.place(('version',))}: this data sheet has format version {version}, and this gtscale reads "
            f"version {VERSION}. Upgrade gtscale, or correct the version."
        )
    for key in sheet.values:
        if key not in _KEYS:
            close = get_close_matches(key.lower(), _KEYS, n=1, cutoff=0.8)
            hint = f"Did you mean {close[0]}?" if close else f"A data sheet has the keys {', '.join(_KEYS)}."
            raise UserError(f"{sheet.place((key,))}: unknown key {key}. {hint}")


def _text(sheet: Document, key: str, example: str) -> str:
    value = sheet.values.get(key)
    if not isinstance(value, str) or not value.strip():
        problem = "needs one value" if key in sheet.values else "is missing"
        raise UserError(f"{sheet.place((key,))}: {key} {problem}. Write a line such as `{key}: {example}`.")
    return " ".join(value.split())


def _figure(sheet: Document, key: str) -> float:
    parse, least, most, example = _FIGURES[key]
    text, label = _text(sheet, key, example), f"{sheet.place((key,))}: {key}"
    value = parse(text, label)
    if not parse(least, key) <= value <= parse(most, key):
        raise UserError(f"{label} must be from {least} to {most}, not {text}. Check the number and its unit.")
    return value
