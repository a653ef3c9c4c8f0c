"""Loading a graph: when its store is written, by which process, and how it is opened.

A store is the folder `<name>-<recipe>-<state>`. The recipe is a hash of the source's path and of the options that
shape the arrays. The state is a hash of the source files' sizes and times, so an edited source looks for a folder
that does not exist yet. One process at a time writes a recipe, under a lock that the system frees if the process
dies, and the folder appears only when it is whole. Readers take no lock. Where there are no locks, each process
writes its own copy, and the first to finish publishes it.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple
from warnings import warn

import numpy as np

from gtscale.cache import cache_folder
from gtscale.data import splits
from gtscale.data.arrays import Array
from gtscale.data.graph_types import GraphTypes
from gtscale.data.links import StoredLinks
from gtscale.data.locate import locate
from gtscale.data.messages import plural, with_frame_names
from gtscale.data.report import Report
from gtscale.data.source import Origin
from gtscale.data.store import checksums, dataset
from gtscale.data.store.dataset import Dataset
from gtscale.data.store.manifest import EDGES, FORMAT, NODES, Manifest
from gtscale.data.store.npy import UNREADABLE
from gtscale.errors import UserError, explain_os_errors
from gtscale.files import atomic_write, locked

if TYPE_CHECKING:
    from gtscale.config import DataConfig
    from gtscale.data.transforms import Transforms

EARLIER_READING = (
    "This run was trained by an earlier gtscale, which read its files differently, so they are read that way again. "
    "To use the corrected reading, which `gtscale prepare` reports, train a new run with output=FOLDER."
)


class _Store(NamedTuple):
    """An open store: its manifest, and the arrays of its node set and its edge set by name."""

    manifest: Manifest
    nodes: dict[str, Array]
    edges: dict[str, Array]


def load(config: DataConfig, *, check_features: bool = True) -> Dataset:
    r"""Open the graph that `config` names, downloading and preparing it first if need be.

    Many processes may call at once: one prepares the graph while the others wait. The stored arrays are checked
    against their checksums, and damage raises `UserError`.

    Args:
        config: The `data` section of a config.
        check_features: If false, large arrays of dense features are not read, so that each rank can check only its
            own share, with `Dataset.verify`.

    Returns:
        The graph, with the split that `config` chooses.

    Example:
        >>> from pathlib import Path
        >>> from gtscale.config import DataConfig
        >>> from gtscale.data import load
        >>> _ = Path("friends.csv").write_text("source,target\nann,bob\nbob,eve\n")
        >>> dataset = load(DataConfig(edges="friends.csv", undirected=True, store="store"))
        >>> dataset.ids().to_pylist(), dataset.num_edges
        (['ann', 'bob', 'eve'], 4)
    """
    return _checked(locate(config), config, check_features)


def load_as_trained(config: DataConfig, fingerprint: str | None) -> Dataset:
    """Open the graph of a run that was trained on the graph `fingerprint`, or of a new run if that is empty.

    Where only the first release's way of reading the files gives that graph, they are read that way, with a warning.
    Otherwise the result is that of `load` without `check_features`, and the caller says if the graph has changed.
    """
    origin = locate(config)
    if fingerprint and _revision(origin, config) and not _gives(origin, config, fingerprint):
        first_release = replace(origin, first_release=True)
        if _gives(first_release, config, fingerprint):
            earlier = _checked(first_release, config, check_features=False)
            return replace(earlier, warnings=[EARLIER_READING, *earlier.warnings])
    return _checked(origin, config, check_features=False)


def load_new(config: DataConfig, transforms: Transforms) -> Dataset:
    """Open another graph for a trained model, applying the training graph's `transforms` and fitting nothing.

    `config` says where the files are and how they are spelled. The features, their scaling, the encodings and the task
    are those of `transforms`, whatever `config` says. Labels and a split are optional. No random split is drawn, so
    without a split of the graph's own, all three masks are empty.

    Unseen categories and classes are reported in the result's `warnings`. A missing feature column, or a transform
    that cannot carry over, raises `UserError`. As with `load_as_trained`, large dense features are not yet checked.
    """
    from gtscale.data.prepare.new_graph import as_in_training

    return _checked(*as_in_training(config, transforms), check_features=False)


def transforms_of(config: DataConfig, dataset: Dataset) -> Transforms:
    """Return the transforms of `dataset`, which was loaded with `config`.

    A store that an earlier gtscale wrote has none. The graph is then prepared once more, in a temporary folder.
    """
    from gtscale.data.prepare.build import build
    from gtscale.data.progress import spinner
    from gtscale.data.transforms.schema import FILE, Transforms

    if dataset.transforms is not None:
        return dataset.transforms
    origin = replace(locate(config), first_release=EARLIER_READING in dataset.warnings)
    beside = dataset.folder.parent if os.access(dataset.folder.parent, os.W_OK) else None
    with (
        explain_os_errors("write", "Make room, or set data.store to a folder on a larger disk.", "a temporary store"),
        TemporaryDirectory(prefix=".", dir=beside) as folder,
        spinner(f"Recovering the transforms of {origin.name}"),
    ):
        (scratch := Path(folder, "scratch")).mkdir()
        if build(origin, config, Path(folder), scratch).fingerprint != dataset.fingerprint:
            raise UserError(
                f"{origin.path} no longer gives the graph in {dataset.folder}, so its transforms cannot be recovered. "
                "Put the original files back, or delete that folder and train again."
            )
        transforms = Transforms.read(Path(folder, FILE))
    with suppress(OSError):  # The store may be read-only.
        transforms.write(dataset.folder / FILE)
    return transforms


def _gives(origin: Origin, config: DataConfig, fingerprint: str) -> bool:
    """Tell whether reading the source in this way gives the graph `fingerprint`."""
    try:
        return _find_or_prepare(origin, config)[0].manifest.fingerprint == fingerprint
    except UserError:
        return False


def _checked(origin: Origin, config: DataConfig, check_features: bool) -> Dataset:
    store, folder = _find_or_prepare(origin, config)
    sums = checksums.Checksums(folder.absolute())
    sums.check_store(check_features)
    return _dataset(store, origin, config, folder, sums)


def _find_or_prepare(origin: Origin, config: DataConfig) -> tuple[_Store, Path]:
    root = config.store or cache_folder() / "graphs"
    recipe = re.sub(r"[^\w-]", "_", origin.name, flags=re.ASCII)[:40] + "-" + _recipe(origin, config)
    folder = root / f"{recipe}-{_state(origin)}"
    return _open(folder) or _prepare(origin, config, folder, recipe), folder


def _open(folder: Path) -> _Store | None:
    """Open a store, or return None if it is absent or damaged."""
    try:
        manifest = Manifest.read(folder)
        return _Store(manifest, manifest.node_sets[NODES].open(folder), manifest.edge_sets[EDGES].open(folder))
    except UserError:
        raise
    except (FileNotFoundError, NotADirectoryError, PermissionError, KeyError, *UNREADABLE):
        return None


def _prepare(origin: Origin, config: DataConfig, folder: Path, recipe: str) -> _Store:
    advice = "every process that needs this graph prepares a copy, so run `gtscale prepare` before a job"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.parent / f"{recipe}.lock", advice) as is_alone:
            # The recipe's folders are stale, damaged, or left by a killed writer, hidden or not. They are listed
            # first, since without a lock another process may publish a good one at any time.
            olds = [*folder.parent.glob(f"{recipe}-*"), *(folder.parent.glob(f".{recipe}-*") if is_alone else ())]
            if store := _open(folder):  # Another process wrote it while this one waited.
                return store
            if folder in olds:
                warn(f"{folder} is damaged, so the graph is prepared again", stacklevel=1)
            for old in olds:
                if not _serves_another_host(old, origin):
                    shutil.rmtree(old, ignore_errors=True)
            try:
                _write_store(origin, config, folder, concurrent=not is_alone)
            except OSError:
                if is_alone or not folder.exists():  # Otherwise another process was first.
                    raise
            if store := _open(folder):
                return store
            raise OSError("what was written cannot be read back")
    except OSError as error:
        if error.filename in map(str, origin.all_files):
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
        raise UserError(
            f"Cannot prepare {origin.name} in {folder.parent}: {error}. "
            "Set data.store to a writable folder with enough room."
        ) from None


def _serves_another_host(folder: Path, origin: Origin) -> bool:
    """Tell whether a store that looks stale here may be current on the host that wrote it.

    Hosts that share a store may each have the source on a disk of their own, at one path but with other times.
    """
    store = None if folder.suffix == ".partial" else _open(folder)
    return store is not None and store.manifest.host != socket.gethostname() and not _same_disk(folder, origin.files)


def _same_disk(folder: Path, files: list[Path]) -> bool:
    return all(file.stat().st_dev == folder.stat().st_dev for file in files)


def _write_store(origin: Origin, config: DataConfig, folder: Path, concurrent: bool) -> None:
    from gtscale.data.prepare.build import build
    from gtscale.data.progress import spinner

    with atomic_write(folder, sync=True, concurrent=concurrent) as partial, spinner(f"Preparing {origin.name}"):
        scratch = partial / "scratch"
        scratch.mkdir(parents=True)
        build(origin, config, partial, scratch).write(partial)
        if not folder.name.endswith(_state(origin)):
            raise UserError(f"{origin.path} changed while it was being read. Run again once it is complete.")
        shutil.rmtree(scratch)


def _recipe(origin: Origin, config: DataConfig) -> str:
    """Hash everything that shapes the arrays, except the content of the source's files."""
    from gtscale.config import Config
    from gtscale.config.identity import left_out_of_hash
    from gtscale.config.roles import Role, keys_with

    options = config.model_dump(exclude=left_out_of_hash(config, keys_with(Config, Role.NOT_STORED), "data"))
    path = origin.path if origin.files else None
    source: list[Any] = [origin.reader, path, origin.undirected, origin.label_kind, origin.featureless]
    if origin.transforms is not None:
        source.append(origin.transforms.model_dump_json())
    elif origin.draws_links:  # Unlike a split of the nodes, it changes the edges.
        source.append([config.split, config.fractions])
    if config.edge_types is not None:  # Their order numbers the nodes and the relations.
        source.append([*(config.node_types or ()), *config.edge_types])
    return _digest([FORMAT, checksums.BLOCK_BYTES, dataset.SPARSE_ZEROS, source, options, *_revision(origin, config)])


def _revision(origin: Origin, config: DataConfig) -> list[int]:
    """Return a number for the recipe if these files may give other arrays than they did in the first release."""
    return [1] if (origin.reader in ("tables", "metis") or config.standardize) and not origin.first_release else []


def _state(origin: Origin) -> str:
    """Hash the names, sizes and times of the source's files."""
    with explain_os_errors("read", "Put the file back."):
        stats = [path.stat() for path in origin.all_files]
    # The change time also catches a copy that kept the size and the modification time.
    return _digest([origin.all_files, [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]])


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda path: str(path.resolve()))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _dataset(store: _Store, origin: Origin, config: DataConfig, folder: Path, sums: checksums.Checksums) -> Dataset:
    """Join the stored arrays with the split that `config` chooses, which is not stored."""
    manifest, nodes, edges = store
    report, labelled = manifest.report, nodes["labelled"]
    flags, how = _chosen_split(nodes, origin, config)
    train, val, test = ((flags & flag != 0) & labelled for flag in splits.FLAGS)
    overlapping = int(np.count_nonzero(train & val | train & test | val & test))

    warnings = list(map(with_frame_names, manifest.warnings))
    if origin.transforms is not None:
        warnings += _changes_since_training(nodes, origin, config, origin.transforms)
    if overlapping:
        warnings.append(f"{plural(overlapping, 'node')} in more than one of train, val and test: scores will flatter.")
    if left_out := int(np.count_nonzero((flags != 0) & ~labelled)):
        warnings.append(f"{plural(left_out, 'node')} in the split but without a label: left out of it.")
    if (
        "splits" in nodes
        and origin.transforms is None
        and config.fractions != type(config).model_fields["fractions"].default
    ):
        warnings.append(f"data.fractions is not used, because {origin.name} comes with its split.")

    features = nodes.get("features")
    if features is None:
        from scipy.sparse import csr_array

        parts = nodes["feature_values"], nodes["feature_columns"], nodes["feature_offsets"]
        features = csr_array(parts, shape=(report["nodes"], report["features"]))
    return Dataset(
        name=origin.name,
        folder=folder.absolute(),
        offsets=edges["offsets"],
        sources=edges["sources"],
        features=features,
        edge_features=edges["edge_features"] if report["edge_features"] else None,
        task=manifest.task,
        labels=nodes["labels"],
        classes=manifest.classes,
        targets=manifest.targets,
        train=train,
        val=val,
        test=test,
        fingerprint=manifest.fingerprint,
        report=Report(
            **report,
            name=origin.name,
            store=str(folder),
            labelled=int(np.count_nonzero(labelled)),
            split=how,
            split_sizes=[int(np.count_nonzero(mask)) for mask in (train, val, test)],
            overlapping=overlapping,
        ),
        warnings=warnings,
        weight_map=manifest.weight_map,
        _ids=(nodes["id_offsets"], nodes["id_text"]) if "id_text" in nodes else manifest.first_id or 0,
        _checksums=sums,
        types=None if manifest.types is None else _types(manifest.types, edges["edge_relations"]),
        links=None if manifest.links is None else StoredLinks(**manifest.links).open(edges),
    )


def _changes_since_training(
    nodes: dict[str, Array], origin: Origin, config: DataConfig, trained: Transforms
) -> list[str]:
    """Return warnings about the keys by which a new graph is read otherwise than its user may expect."""
    found = []
    if bool(origin.undirected) != trained.undirected:
        found.append(
            f"The model was trained {'with' if trained.undirected else 'without'} added reverse edges, but "
            f"data.undirected is now {str(origin.undirected).lower()}, so its predictions may be poor."
        )
    if "splits" in nodes and config.split >= len(nodes["splits"]):
        found.append(
            f"The new graph has {plural(len(nodes['splits']), 'split')}, so data.split={config.split} uses none."
        )
    return found


def _types(stored: dict[str, Any], edge_relations: Array) -> GraphTypes:
    relations: Any = [tuple(relation) for relation in stored["relations"]]  # JSON has made lists of them.
    return GraphTypes(**stored | {"relations": relations}, edge_relations=edge_relations)


def _chosen_split(nodes: dict[str, Array], origin: Origin, config: DataConfig) -> tuple[Array, str]:
    """Return each node's split flags, and a phrase that says where they came from."""
    if origin.label_kind == "link":  # Its split is of the links, and is stored.
        return np.zeros(len(nodes["labelled"]), np.uint8), "random" if origin.draws_links else "given"
    given, labelled = nodes.get("splits"), nodes["labelled"]
    if origin.transforms is not None and (given is None or config.split >= len(given)):
        return np.zeros(len(labelled), np.uint8), "none"
    if given is None:
        id_hashes = nodes["lots"] if "lots" in nodes else np.arange(len(labelled), dtype=np.uint64)
        return splits.random_split(id_hashes, labelled, config.fractions, config.split), f"random, seed {config.split}"
    if config.split >= len(given):
        choices = "0" if len(given) == 1 else f"a number from 0 to {len(given) - 1}"
        raise UserError(
            f"data.split is {config.split}, but {origin.path} has {plural(len(given), 'split')}. Set it to {choices}."
        )
    return given[config.split], "given" if len(given) == 1 else f"number {config.split} of the {len(given)} given"
