"""From a `data` section to files on disk and the name of their reader. Nothing here reads a graph."""

from __future__ import annotations

from difflib import get_close_matches
from os.path import commonpath
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gtscale.data.datasets.catalog import NAMED_SETS, NOT_NAMED, PLANETOID_PARTS, NamedSet, named_set
from gtscale.data.labels import label_kind
from gtscale.data.messages import quoted_list, setting
from gtscale.data.source import Origin
from gtscale.data.table_files import require_path, table_parts, visible_files
from gtscale.errors import UserError, explain_os_errors
from gtscale.registry.readers import COMPRESSIONS, READERS

if TYPE_CHECKING:
    from gtscale.config import DataConfig

_FORMATS = (
    "data.path takes an .npz, .mtx or METIS .graph file, an edge table, or a Planetoid, OGB, Reddit "
    "or save_pyg folder. For tables, set data.edges and data.nodes."
)


class _Claim(NamedTuple):
    """A reader, the file or folder that it claims, and every file that it reads."""

    reader: str
    path: Path
    files: list[Path]


def locate(config: DataConfig) -> Origin:
    """Find the source's files, downloading those of a named set if they are absent."""
    with explain_os_errors("read", "Check the path and its permissions."):
        name, claim, entry = _find(config)
    link_files = [file for key, path in config.links.paths.items() for file in table_parts(path, f"data.links.{key}")]
    if config.integer_ids and claim.reader != "tables" and not link_files:
        raise UserError(f"data.integer_ids only applies to tables, and {name} is not read from one. Remove the key.")

    undirected, kind, featureless = config.undirected, label_kind(config.task), str(config.featureless)
    if entry is not None:
        undirected = entry.undirected if undirected is None else undirected
        kind = entry.task if kind == "auto" else kind
    if claim.reader == "ogbl" and kind == "auto":
        kind = "link"
    if claim.reader == "synthetic":
        undirected = bool(undirected)
    if featureless == "auto":
        featureless = "edges" if any(file.name == "edge-feat.csv.gz" for file in claim.files) else "degree"
    return Origin(name, *claim, undirected, kind, featureless, link_files=link_files, model_files=_model_files(config))


def on_disk(config: DataConfig) -> bool:
    """Tell whether `load` would find the graph without a download.

    Args:
        config: The `data` section of a config.

    Returns:
        True if the source's files are present, or if the graph is generated.

    Example:
        >>> from gtscale.config import DataConfig
        >>> from gtscale.data import on_disk
        >>> on_disk(DataConfig(name="synthetic")), on_disk(DataConfig(name="cora", root="nowhere"))
        (True, False)
    """
    if config.name == "synthetic":
        return True
    if config.name is not None:
        return bool(_claim_under_root(config.name, config.root) or _users_archive(config.name, config.root))
    tables = [table.path for table in config.tables.values()]
    return all(path.exists() for path in ([config.path] if config.path else tables))


def _model_files(config: DataConfig) -> list[Path]:
    folders = {Path(table.text_model) for table in config.tables.values() if table.text and table.text_model}
    return sorted(file for folder in folders if folder.is_absolute() for file in visible_files(folder))


def _find(config: DataConfig) -> tuple[str, _Claim, NamedSet | None]:
    """Return the graph's name, its files, and the named set that it is, if any."""
    if tables := config.tables:
        files = [file for key, table in tables.items() for file in table_parts(table.path, f"{key}.path")]
        folders = [table.path.absolute().parent for table in tables.values()]
        path = config.edges.path if config.edges else Path(commonpath(folders))
        return _stem(path), _Claim("tables", path, files), None
    if config.path is not None:
        require_path(config.path, "data.path")
        if (claim := _claim_file(config.path) or _claim_folder(config.path)) is None:
            raise _unknown_format(config.path)
        path = claim.path.resolve()
        name = _stem(path.parent if path.name == "raw" else path)
        owners = (entry for entry in NAMED_SETS if claim.reader.startswith("ogb") and name in entry.folders)
        return name, claim, next(owners, None)

    assert config.name is not None
    if config.name == "synthetic":
        return config.name, _Claim("synthetic", Path("data.synthetic"), []), None
    entry = named_set(config.name)
    if claim := _claim_under_root(config.name, config.root):
        return entry.name if entry else config.name, claim, entry
    if entry is None:
        raise _unknown_name(config.name, config.root)
    return entry.name, _download(entry, config), entry


def _download(entry: NamedSet, config: DataConfig) -> _Claim:
    from gtscale.data.datasets.download import fetch

    name, folder = entry.name, config.root / entry.name
    fetch(entry, folder, _users_archive(name, config.root), config, lambda: _claim_folder(folder, name) is not None)
    if (claim := _claim_folder(folder, name)) is None:
        raise UserError(f"{folder} does not hold {name} in its published layout. Remove the folder and run again.")
    return claim


def _claim_file(path: Path) -> _Claim | None:
    """Return the claim of the reader with the longest suffix that the file's name ends with."""
    readers = {suffix: name for name, reader in READERS.items() for suffix in reader.suffixes}
    suffix = max(filter(path.name.lower().endswith, readers), key=len, default=None)
    if suffix is None or not path.is_file():
        return None
    if path.name.startswith("ind.") and readers[suffix] != "tables":  # Planetoid's `.graph` file is not METIS text.
        return None
    return _Claim(readers[suffix], path, [path])


def _claim_folder(folder: Path, name: str = "") -> _Claim | None:
    """Return the claim on the folder, or on the one graph in it or in its `raw`. `name` chooses among several."""
    if not folder.is_dir():
        return None
    for key, reader in READERS.items():
        if any(file.is_file() for marker in reader.markers for file in folder.glob(marker)):
            files = [file for pattern in reader.files for file in sorted(folder.glob(pattern)) if file.is_file()]
            if key != "reddit" or len(files) == 2:
                return _Claim(key, folder, files)
    if name == "reddit" and any((folder / file).is_file() for file in READERS["reddit"].files):
        return None  # Either half alone would pass for an .npz graph.

    graphs: dict[str, _Claim] = {}
    packed: dict[str, _Claim] = {}
    for file in sorted(folder.iterdir()):
        if file.match("ind.*.graph"):
            parts = [file.with_name(f"{file.stem}.{part}") for part in PLANETOID_PARTS]
            if not name or all(part.is_file() for part in parts):  # A named set's missing parts are downloaded.
                graphs[file.stem.removeprefix("ind.")] = _Claim("planetoid", folder, parts)
        # A table among other files is as likely to hold nodes or notes as edges.
        elif file.name[0] != "." and (claim := _claim_file(file)) and claim.reader != "tables":
            is_packed = file.suffix.lower() in COMPRESSIONS
            (packed if is_packed else graphs)[Path(file.stem).stem if is_packed else file.stem] = claim
    graphs = graphs or packed  # A download often lies beside what was unpacked from it.
    if named := graphs.get(name) or graphs.get(name.replace("-", "_")):
        return named
    if len(graphs) > 1:
        raise UserError(
            f"{folder} holds several graphs ({quoted_list(list(graphs))}). Set data.path to one file or folder."
        )
    return next(iter(graphs.values()), None) or _claim_folder(folder / "raw", name)


def _candidate_folders(name: str, root: Path) -> list[Path]:
    """Return the folders under `root` in which gtscale or another tool would keep the graph, in any letter case."""
    entry = named_set(name)
    present = {path.name.lower(): path for path in root.glob("*/")}
    names = entry.folders if entry else [name]
    return [root / names[0], *(present[other.lower()] for other in names if other.lower() in present)]


def _claim_under_root(name: str, root: Path) -> _Claim | None:
    wanted = entry.name if (entry := named_set(name)) else name
    claims = (_claim_file(path) or _claim_folder(path, wanted) for path in _candidate_folders(name, root))
    return next(filter(None, claims), None)


def _users_archive(name: str, root: Path) -> Path | None:
    """Return a named set's zip file, if the user has put it in place."""
    if (entry := named_set(name)) is None or not entry.files[0].endswith(".zip"):
        return None
    archives = (folder / entry.files[0] for folder in [*_candidate_folders(name, root), root])
    return next(filter(Path.is_file, archives), None)


def _unknown_format(path: Path) -> UserError:
    from gtscale.data.compression import require_text

    if path.is_file():
        require_text(path)
    files = [file for file in sorted(path.glob("*")) if file.is_file() and file.name[0] != "."]
    edges = [file for file in files if "edge" in file.name.lower() or file.name.startswith("out.")]
    nodes = [file for file in files if "node" in file.name.lower() and file not in edges]
    tables = {"data.edges.path": [path] if path.is_file() else edges, "data.nodes.path": nodes}
    words = " ".join(setting(key, str(found[0])) for key, found in tables.items() if len(found) == 1)
    hint = f" Here, try {words}." if len(tables["data.edges.path"]) == 1 else ""
    return UserError(f"data.path: cannot tell what graph {path} holds. {_FORMATS}{hint}")


def _unknown_name(name: str, root: Path) -> UserError:
    if reason := NOT_NAMED.get(name.lower().replace("_", "-")):
        return UserError(f"data.name: {name} {reason}")
    if (root / name).is_dir():
        return UserError(f"data.name: cannot tell what graph {root / name} holds. {_FORMATS}")
    names = ["synthetic", *(entry.name for entry in NAMED_SETS)]
    close = get_close_matches(name.lower(), names, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The named sets are {', '.join(names)}."
    return UserError(f"data.name: {name!r} is not a named set, and there is no folder {root / name}. {hint}")


def _stem(path: Path) -> str:
    return path.resolve().name.partition(".")[0] or "graph"
