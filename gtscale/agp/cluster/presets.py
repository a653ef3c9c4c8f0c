"""The presets describe common GPU hosts, for planning before anything has been measured.

The collectives within a host are a few of NVIDIA's timings from github.com/ai-dynamo/aiconfigurator, and those
across hosts from an nccl-tests log of github.com/xxrjun/nccl-tests-cluster; both are under Apache-2.0.
Compute is that of the card's profile in `measured/`, which `agp profile --out FILE` writes. Without one, it is
estimated from NVIDIA's data sheet (fp32 without tensor cores; bf16 without sparsity).
docs/hardware.md gives the source of each figure.
"""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from gtscale.agp.cluster.data_sheet import is_data_sheet, read_data_sheet
from gtscale.agp.cluster.schema import Cluster, Collective, Compute, Curve, Hardware, Ratings, read_profile
from gtscale.errors import UserError
from gtscale.units import size_text

Table = dict[tuple[Collective, int], tuple[float, ...]]  # microseconds, by collective and GPUs

_ONE_HOST_BYTES = [2**12, 2**16, 2**20, 2**22, 2**25, 2**29]
_A100: Table = {
    ("all_gather", 2): (9.4, 12.5, 19.9, 43.3, 154, 1790),
    ("all_gather", 4): (11.0, 15.4, 22.5, 60.7, 176, 2102),
    ("all_gather", 8): (14.7, 21.1, 26.8, 48.0, 218, 2288),
    ("all_reduce", 2): (10.2, 13.0, 40.8, 55.8, 224, 2781),
    ("all_reduce", 4): (14.3, 17.8, 29.8, 68.8, 288, 3716),
    ("all_reduce", 8): (21.4, 28.1, 38.9, 77.3, 367, 4226),
    ("all_to_all", 2): (11.1, 13.9, 22.8, 38.2, 136, 1635),
    ("all_to_all", 4): (12.4, 14.5, 25.2, 41.4, 173, 2066),
    ("all_to_all", 8): (15.6, 14.2, 25.8, 64.3, 191, 2314),
    ("reduce_scatter", 2): (9.4, 11.8, 19.4, 41.2, 135, 1612),
    ("reduce_scatter", 4): (11.2, 13.9, 21.1, 56.7, 166, 1982),
    ("reduce_scatter", 8): (14.7, 18.0, 23.4, 52.0, 210, 2207),
}
_H100: Table = {
    ("all_gather", 2): (5.3, 6.4, 11.3, 27.0, 92.9, 1039),
    ("all_gather", 4): (7.4, 9.0, 13.6, 37.0, 109, 1267),
    ("all_gather", 8): (10.6, 13.1, 17.1, 33.4, 125, 1402),
    ("all_reduce", 2): (6.5, 7.3, 14.7, 33.1, 144, 1686),
    ("all_reduce", 4): (9.8, 11.3, 18.1, 42.2, 176, 2300),
    ("all_reduce", 8): (16.0, 18.7, 25.4, 50.5, 200, 2111),
    ("all_to_all", 2): (6.6, 12.0, 14.8, 21.2, 81.2, 959),
    ("all_to_all", 4): (7.6, 9.6, 15.6, 24.8, 111, 1397),
    ("all_to_all", 8): (7.5, 8.7, 15.6, 26.2, 125, 1490),
    ("reduce_scatter", 2): (5.3, 6.3, 10.7, 23.8, 95.7, 1078),
    ("reduce_scatter", 4): (7.3, 8.2, 11.6, 32.9, 106, 1300),
    ("reduce_scatter", 8): (10.6, 11.7, 14.6, 29.9, 111, 1399),
}
_H200: Table = {
    ("all_gather", 2): (5.2, 6.2, 11.3, 26.4, 90.2, 1042),
    ("all_gather", 4): (7.3, 8.8, 13.5, 35.9, 105, 1272),
    ("all_gather", 8): (10.6, 13.1, 17.0, 41.3, 123, 1395),
    ("all_reduce", 2): (6.7, 7.4, 14.3, 32.4, 139, 1704),
    ("all_reduce", 4): (9.4, 11.2, 18.1, 39.8, 172, 2311),
    ("all_reduce", 8): (16.0, 19.9, 26.1, 51.4, 197, 2040),
    ("all_to_all", 2): (6.9, 11.5, 13.5, 19.8, 80.4, 902),
    ("all_to_all", 4): (6.8, 10.8, 14.5, 23.0, 107, 1262),
    ("all_to_all", 8): (11.0, 12.1, 16.2, 26.6, 124, 1510),
    ("reduce_scatter", 2): (5.3, 6.3, 10.4, 23.4, 92.0, 1083),
    ("reduce_scatter", 4): (7.4, 8.2, 11.7, 32.8, 102, 1294),
    ("reduce_scatter", 8): (10.8, 13.0, 14.4, 30.4, 112, 1393),
}
_B200: Table = {
    ("all_gather", 2): (8.9, 10.3, 12.7, 23.2, 54.3, 612),
    ("all_gather", 4): (11.3, 14.4, 14.9, 25.2, 71.0, 711),
    ("all_gather", 8): (18.6, 19.5, 18.7, 29.2, 114, 761),
    ("all_reduce", 2): (10.3, 11.4, 14.2, 36.8, 83.2, 1005),
    ("all_reduce", 4): (15.5, 16.8, 19.0, 35.8, 123, 1271),
    ("all_reduce", 8): (26.0, 29.0, 30.1, 53.4, 168, 1335),
    ("all_to_all", 2): (9.2, 13.6, 16.7, 21.8, 63.7, 810),
    ("all_to_all", 4): (10.2, 12.8, 17.7, 24.2, 73.7, 825),
    ("all_to_all", 8): (13.3, 13.4, 18.8, 26.5, 88.8, 834),
    ("reduce_scatter", 2): (9.1, 9.9, 12.0, 22.0, 54.6, 651),
    ("reduce_scatter", 4): (13.2, 12.6, 14.2, 24.4, 70.0, 729),
    ("reduce_scatter", 8): (16.4, 19.9, 20.4, 27.2, 107, 766),
}
_L40S: Table = {
    ("all_gather", 2): (7.9, 9.3, 48.5, 122, 868, 13698),
    ("all_gather", 4): (8.7, 21.0, 155, 674, 5274, 84965),
    ("all_gather", 8): (15.1, 86.0, 510, 2912, 24643, 400176),
    ("all_reduce", 2): (6.5, 12.6, 74.8, 222, 1689, 26700),
    ("all_reduce", 4): (12.4, 32.2, 268, 1235, 9837, 156034),
    ("all_reduce", 8): (25.8, 164, 863, 5149, 38854, 649471),
    ("all_to_all", 2): (9.4, 11.5, 43.4, 112, 764, 12042),
    ("all_to_all", 4): (9.6, 29.9, 186, 698, 5426, 88647),
    ("all_to_all", 8): (12.8, 82.5, 862, 3231, 24276, 238056),
    ("reduce_scatter", 2): (7.7, 9.2, 47.5, 125, 901, 14182),
    ("reduce_scatter", 4): (8.8, 23.1, 152, 644, 5205, 80987),
    ("reduce_scatter", 8): (15.2, 98.4, 540, 2523, 18143, 284228),
}
_TEN_HOSTS_BYTES = [2**25, 2**27, 2**29, 2**31, 2**34]
_H100_TEN_HOSTS: Table = {
    ("all_gather", 80): (682, 841, 2426, 6977, 52314),
    ("all_reduce", 80): (799, 1251, 3327, 12586, 105854),
    ("all_to_all", 80): (970, 2945, 10656, 42268, 336737),
    ("reduce_scatter", 80): (689, 1059, 2473, 6788, 52459),
}


def _curves(sizes: list[int], table: Table, hosts: int = 1) -> list[Curve]:
    return [
        Curve(collective=collective, ranks=gpus, hosts=hosts, bytes=sizes, seconds=[time / 1e6 for time in times])
        for (collective, gpus), times in table.items()
    ]


def _preset(
    name: str, memory_mib: int, ratings: Ratings, curves: list[Curve], *sources: str, profile: str | None = None
) -> Cluster:
    hardware = Hardware(device="cuda", name=name, memory_bytes=memory_mib * 2**20, ranks_per_host=8, ranks=8)
    cluster = Cluster(hardware=hardware, sources=list(sources), curves=curves, compute=Compute(ratings=ratings))
    if profile is None:
        return with_rated_compute(cluster)
    measured = read_profile(Path(__file__).parent / "measured" / profile)
    compute = measured.compute.model_copy(update={"ratings": ratings})
    return cluster.model_copy(update={"compute": compute, "sources": [*sources, *measured.compute_sources]})


def with_rated_compute(cluster: Cluster) -> Cluster:
    """Return a cluster that has a data sheet, with its compute estimated from that and not from any timings."""
    credit = f"compute: estimated from the data sheet of the {cluster.hardware.name}"
    sources = [source for source in cluster.sources if source not in cluster.compute_sources]
    compute = Compute(ratings=cluster.compute.data_sheet)
    return cluster.model_copy(update={"compute": compute, "sources": [*sources, credit]})


PRESETS = {
    "a100-nvlink": _preset(
        "NVIDIA A100-SXM4-80GB",
        81_920,
        Ratings(memory_bytes_per_second=2.039e12, fp32_flops=19.5e12, bf16_flops=312e12),
        _curves(_ONE_HOST_BYTES, _A100),
        "collectives: NVIDIA's timings of NCCL 2.27.3 (ai-dynamo/aiconfigurator)",
    ),
    "h100-nvlink": _preset(
        "NVIDIA H100 80GB HBM3",
        81_920,
        Ratings(memory_bytes_per_second=3.35e12, fp32_flops=67e12, bf16_flops=989e12),
        _curves(_ONE_HOST_BYTES, _H100) + _curves(_TEN_HOSTS_BYTES, _H100_TEN_HOSTS, hosts=10),
        "collectives in a host: NVIDIA's timings of NCCL 2.29.2 (ai-dynamo/aiconfigurator)",
        "collectives across hosts: one cluster of 10 hosts, 50 GB/s a GPU (xxrjun/nccl-tests-cluster)",
        profile="h100.json",
    ),
    "h200-nvlink": _preset(
        "NVIDIA H200",
        143_771,
        Ratings(memory_bytes_per_second=4.8e12, fp32_flops=67e12, bf16_flops=989e12),
        _curves(_ONE_HOST_BYTES, _H200),
        "collectives: NVIDIA's timings of NCCL 2.29.2 (ai-dynamo/aiconfigurator)",
    ),
    "b200-nvlink": _preset(
        "NVIDIA B200",
        183_359,
        Ratings(memory_bytes_per_second=7.7e12, fp32_flops=75e12, bf16_flops=2250e12),
        _curves(_ONE_HOST_BYTES, _B200),
        "collectives: NVIDIA's timings of NCCL 2.29.2 (ai-dynamo/aiconfigurator)",
    ),
    "l40s-pcie": _preset(
        "NVIDIA L40S",
        46_068,
        Ratings(memory_bytes_per_second=864e9, fp32_flops=91.6e12, bf16_flops=362e12),
        _curves(_ONE_HOST_BYTES, _L40S),
        "collectives: NVIDIA's timings of NCCL 2.27.3 on one server; PCIe differs by server (ai-dynamo/aiconfigurator)",
    ),
}
# Other cards with the presets' chips, whose names do not give their memory.
_MEMORY_MIB = {"NVIDIA H100 PCIe": 81_559, "NVIDIA H100 NVL": 95_830, "NVIDIA H200 NVL": 143_771}


def load_cluster(name: str) -> Cluster:
    """Return the profile or the data sheet in the file `name`, or else the preset of that name."""
    path = Path(name)
    if os.path.isfile(path):  # noqa: PTH113 (never raises, as on a long name)
        return read_data_sheet(path) if is_data_sheet(path) else read_profile(path)
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    close = [preset for preset in PRESETS if preset.startswith(f"{name.lower()}-")]
    close += get_close_matches(name.lower(), PRESETS, n=1)
    hint = f"Did you mean {close[0]}?" if close else "Write a data sheet, or run `agp profile` or `agp import`."
    raise UserError(f"The cluster {name!r} is neither a file nor a preset ({', '.join(PRESETS)}). {hint}")


def preset_for(gpu: str) -> Cluster | None:
    """Return the preset with this GPU's chip, or None if there is none.

    Its compute is the nearest at hand. Its memory and its links may be another card's: see `memory_of` and `links_of`.
    """
    return next((preset for name, preset in PRESETS.items() if name.partition("-")[0] in _words(gpu)), None)


def same_card(one: str, other: str) -> bool:
    """Tell whether two names are those of one model of GPU. Older drivers leave out the vendor."""
    return _words(one) == _words(other)


def memory_of(gpu: str) -> int | None:
    """Return the bytes of memory of the GPU with this name, or None if the name does not settle that."""
    if {"gh200", "mig"} & set(_words(gpu)):  # Such a name gives the memory of the CPU, or of the whole card.
        return None
    if stated := re.search(r"\b(\d{1,4}) ?GB\b", gpu):
        return int(stated[1]) * 2**30
    known = {preset.hardware.name: preset.hardware.memory_bytes for preset in PRESETS.values()}
    known |= {name: size * 2**20 for name, size in _MEMORY_MIB.items()}
    return next((size for name, size in known.items() if same_card(name, gpu)), None)


def memory_notes(hardware: Hardware) -> list[str]:
    """Say if a profile's memory is assumed, or is more than its card has, as it may be in one of the first release."""
    if hardware.memory_assumed:
        return [
            f"The memory of the {hardware.name} is not known, so it is taken to be only "
            f"{size_text(hardware.memory_bytes)}. Add --memory with the total that nvidia-smi shows, such as 46068MiB."
        ]
    known = memory_of(hardware.name) if hardware.device == "cuda" else None
    if known is None or hardware.memory_bytes < 1.1 * known:  # Some cards have 7% more with ECC off.
        return []
    return [
        f"Each GPU is taken to have {size_text(hardware.memory_bytes)}, but the {hardware.name} has "
        f"{size_text(known)}. Unless you meant that, add --memory {known // 2**20}MiB."
    ]


def launch_memory(described: Hardware, launched: Hardware) -> int:
    """Return the bytes that a run may plan on. A profile can lower those of its own card, but not another card's."""
    if described.memory_assumed or (launched.device == "cuda" and not same_card(described.name, launched.name)):
        return launched.memory_bytes
    return min(described.memory_bytes, launched.memory_bytes)


def links_of(gpu: str) -> str | None:
    """Return the name of the preset whose hosts link this GPU, or None.

    A chip's SXM modules share their NVLink. PCIe belongs to the server, so a card's name says nothing of it.
    """
    preset = preset_for(gpu)
    if preset is None or not (same_card(gpu, preset.hardware.name) or "sxm" in gpu.lower()):
        return None
    return next((name for name in PRESETS if PRESETS[name] is preset and name.endswith("-nvlink")), None)


def _words(gpu: str) -> list[str]:
    return [word for word in re.findall(r"[a-z\d]+", gpu.lower()) if word != "nvidia"]
