"""Makes a profile from logs of nccl-tests, or adds them to an existing one. `nccl_log` parses the logs."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from gtscale.agp.cluster.cross_validation import with_fit_error
from gtscale.agp.cluster.nccl_log import LoggedTest, check_complete, read_log, tell_hosts_apart
from gtscale.agp.cluster.network import within_host_note
from gtscale.agp.cluster.presets import PRESETS, memory_notes, memory_of, preset_for, same_card, with_rated_compute
from gtscale.agp.cluster.schema import COLLECTIVES, FORMAT_VERSION, Cluster, Collective, Curve, Hardware
from gtscale.errors import UserError

_LEAST_MEMORY = 16 * 2**30  # that a GPU of unknown size is taken to have

_Names = str | Sequence[str] | None


def import_logs(
    paths: Sequence[Path], collective: _Names = None, compute: Cluster | None = None, memory: int | None = None
) -> tuple[Cluster, list[str]]:
    """Return the profile that the logs give, and notes on what was left out of it or assumed.

    `collective` names the tests of logs that do not name their own: one name for all logs, or one for each. `compute`
    supplies the compute part in place of the preset for the logs' GPU, and `memory` the bytes of that GPU.
    """
    runs, curves, notes = _timings(paths, collective)
    gpu, per_host = _gpu(runs), _ranks_per_host(runs)
    compute = _compute(gpu, compute, runs[0].path)
    if not same_card(gpu, compute.hardware.name):
        notes.append(f"The logs name the {gpu}, and compute is that of the {compute.hardware.name}.")
    memory, ranks = memory or _memory(gpu, compute), max(curve.ranks for curve in curves)
    hardware = Hardware(
        device="cuda",
        name=gpu,
        memory_bytes=memory or _LEAST_MEMORY,
        memory_assumed=not memory,
        ranks_per_host=per_host,
        ranks=ranks,
    )
    sources = [_credit(paths), *compute.compute_sources]
    cluster = Cluster(hardware=hardware, sources=sources, curves=curves, compute=compute.compute)
    return with_fit_error(cluster), notes + _gaps(cluster)


def append_logs(
    profile: Cluster, paths: Sequence[Path], collective: _Names = None, memory: int | None = None
) -> tuple[Cluster, list[str]]:
    """Return `profile` with the logs' timings, and notes on what they replaced. Its compute part and credits stay."""
    runs, added, notes = _timings(paths, collective)
    gpu, hardware = _gpu(runs), profile.hardware
    if hardware.device != "cuda" or not same_card(gpu, hardware.name):
        raise UserError(f"The logs name the {gpu}, and the profile is of {hardware.name}. Import them on their own.")
    per_host = _ranks_per_host(runs, hardware.ranks_per_host)
    if per_host != hardware.ranks_per_host and any(curve.hosts > 1 for curve in profile.curves):
        raise UserError(
            f"The logs use {per_host} GPUs of a host, and the profile's timings across hosts use "
            f"{hardware.ranks_per_host}. Import the logs on their own, with --compute and this profile."
        )
    curves = {(curve.collective, curve.ranks, curve.hosts): curve for curve in profile.curves}
    for curve in added:
        key = curve.collective, curve.ranks, curve.hosts
        if (old := curves.get(key)) is None:
            curves[key] = curve
            continue
        curves[key] = _spliced(old, curve)
        if replaced := len(old.bytes) + len(curve.bytes) - len(curves[key].bytes):
            notes.append(
                f"Replaced {replaced} of the {len(old.bytes)} timings of {old.collective}, {old.ranks} ranks on "
                f"{old.hosts} host(s): those from {curve.bytes[0]:,} to {curve.bytes[-1]:,} bytes."
            )
    if memory is not None:
        profile = profile.with_hardware(memory_bytes=memory, memory_assumed=False)
    ranks = max(hardware.ranks, *(curve.ranks for curve in added))
    changes = {
        "format_version": FORMAT_VERSION,
        "sources": list(dict.fromkeys([*profile.sources, _credit(paths)])),
        "curves": [curves[key] for key in sorted(curves)],
    }
    cluster = profile.model_copy(update=changes).with_hardware(ranks_per_host=per_host, ranks=ranks)
    return with_fit_error(cluster), notes + _gaps(cluster)


def _spliced(old: Curve, new: Curve) -> Curve:
    """Return `old` with the samples of `new` in the range that those cover. Logs give no overlap, so that stays."""
    times = {
        size: time
        for size, time in zip(old.bytes, old.seconds, strict=True)
        if not new.bytes[0] <= size <= new.bytes[-1]
    }
    times |= zip(new.bytes, new.seconds, strict=True)
    return old.model_copy(update={"bytes": sorted(times), "seconds": [times[size] for size in sorted(times)]})


def _credit(paths: Sequence[Path]) -> str:
    return f"collectives: nccl-tests logs {', '.join(path.name for path in paths)}"


def _gaps(cluster: Cluster) -> list[str]:
    """Say which timings the profile lacks, and whether its memory is in doubt."""
    notes = memory_notes(cluster.hardware)
    if missing := [kind for kind in COLLECTIVES if all(curve.collective != kind for curve in cluster.curves)]:
        notes.append(f"No log has {' or '.join(missing)}: plans estimate it from the others where they can.")
    if note := within_host_note(cluster):
        notes.append(note)
    return notes


def _timings(paths: Sequence[Path], collective: _Names) -> tuple[list[LoggedTest], list[Curve], list[str]]:
    """Return the logs' tests that training uses, their curves, and notes on the other tests."""
    samples: dict[tuple[Collective, int, int], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    used, notes = [], []
    unnamed = Counter[tuple[Collective, int, int]]()
    for run, name in _named_runs(paths, [collective] if isinstance(collective, str) else collective or []):
        if (kind := _collective(name)) is None:
            notes.append(f"{run.path}, line {run.line}: left out {name}, which training does not use.")
            continue
        check_complete(run)
        if tell_hosts_apart(run):
            notes.append(
                f"{run.path}, line {run.line}: ranks repeat a host's name and device, so they are taken to be on "
                f"{len(set(run.hosts))} hosts."
            )
        used.append(run)
        key = kind, len(run.hosts), len(set(run.hosts))
        unnamed[key] += run.name is None
        if run.name is None and unnamed[key] == 2:
            notes.append(
                f"{run.path}, line {run.line}: this test is taken for a repeat of an earlier {kind}, and their median "
                "is kept. If it is another test, give each its own log and its own --collective."
            )
        for size, seconds in run.rows:
            samples[key][size].append(seconds)
    if not used:
        raise UserError(f"{paths[0]} holds none of {', '.join(COLLECTIVES)}. Run those tests.")
    curves = []
    for (kind, ranks, hosts), times in sorted(samples.items()):
        medians = [statistics.median(times[size]) for size in sorted(times)]
        curves.append(Curve(collective=kind, ranks=ranks, hosts=hosts, bytes=sorted(times), seconds=medians))
    return used, curves, notes


def _named_runs(paths: Sequence[Path], collectives: Sequence[str]) -> Iterator[tuple[LoggedTest, str]]:
    """Yield each test of the logs with its name, which is its own or else the one that was given for its log."""
    if unknown := [name for name in collectives if _collective(name) is None]:
        raise UserError(f"--collective must be one of {', '.join(COLLECTIVES)}, not {unknown[0]!r}.")
    is_one_each = len(set(collectives)) > 1
    if is_one_each and len(collectives) != len(paths):
        raise UserError(
            f"--collective is given {len(collectives)} times for {len(paths)} log(s). "
            "Give it once for all logs, or once for each log, in their order."
        )
    for index, path in enumerate(paths):
        given = collectives[index if is_one_each else 0] if collectives else None
        for run in read_log(path):
            if not (name := run.name or given):
                raise run.error(f"this log does not name its test. Add --collective {'|'.join(COLLECTIVES)}.")
            if is_one_each and given and _collective(name) != _collective(given):
                raise run.error(f"this test is {name}, but its --collective is {given}. Check the order of the names.")
            yield run, name


def _collective(name: str) -> Collective | None:
    """Return the collective that a test's name stands for, or None if training does not use it."""
    letters = re.sub(r"[-_ ]|perf.*", "", name.lower())
    return next((kind for kind in COLLECTIVES if kind.replace("_", "") == letters), None)


def _gpu(runs: list[LoggedTest]) -> str:
    """Return the name of the GPU that all the tests ran on."""
    first, *others = gpus = sorted(set().union(*(run.gpus for run in runs)))
    if not all(same_card(first, other) for other in others):
        raise UserError(f"The logs name different GPUs ({', '.join(gpus)}). Import each kind on its own.")
    return first


def _ranks_per_host(runs: list[LoggedTest], at_least: int = 1) -> int:
    """Return the number of GPUs on a host. A test that spans hosts must use them all."""
    most = max(at_least, *(run.hosts.count(host) for run in runs for host in set(run.hosts)))
    for run in runs:
        if 1 < len(set(run.hosts)) != len(run.hosts) / most:
            raise run.error(f"this test does not use {most} GPUs on every host, as plans do. Leave its log out.")
    return most


def _compute(gpu: str, given: Cluster | None, log: Path) -> Cluster:
    """Return the profile whose compute part describes the GPU."""
    compute = given or preset_for(gpu)
    if compute is None:
        raise UserError(
            f"{log} names the GPU {gpu!r}, which has no preset. Add --compute with its data sheet, with a profile that "
            f"`agp profile` made on one such GPU, or with the nearest of {', '.join(PRESETS)}."
        )
    if compute.hardware.device != "cuda":
        raise UserError(f"--compute is a profile of CPUs, and the logs name the {gpu}. Give one of a GPU.")
    if compute.compute.kernels and compute.compute.ratings and not same_card(gpu, compute.hardware.name):
        return with_rated_compute(compute)  # A preset's timings are not this card's, so plans must say "estimated".
    return compute


def _memory(gpu: str, compute: Cluster) -> int | None:
    """Return the GPU's bytes of memory, if known. They come from `compute` only if that describes this very card."""
    is_same = same_card(gpu, compute.hardware.name) and not compute.hardware.memory_assumed
    return memory_of(gpu) or (compute.hardware.memory_bytes if is_same else None)
