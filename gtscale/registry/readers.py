"""The file formats. `gtscale.data.locate` matches paths against `READERS`, and the store calls the reader it finds."""

from dataclasses import dataclass

from gtscale.registry.entry import Entry

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
PARQUET_SUFFIXES = (".parquet", ".pq")


def _text(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + compression for suffix in suffixes for compression in ("", *COMPRESSIONS))


TABLE_SUFFIXES = _text(".csv", ".tsv", ".tab", ".txt", *PARQUET_SUFFIXES)  # Those of the parts in a table's folder.
SAVED_PYG_FILE = "gtscale-graph.json"


@dataclass(frozen=True)
class Reader(Entry):
    """What is known of a format without importing its reader.

    A reader claims either single files, by `suffixes`, or folders, by `markers`.

    Attributes:
        path: Its function `read(origin, config, scratch)`, as `module:function`. It returns or yields a `NodeSet` and
            an `EdgeSet` of `gtscale.data.source`, and may keep temporary files in the folder `scratch`. For a
            typed graph, it gives a set for each `node_type` and each `relation`.
        suffixes: The endings of the files that it claims, in lower case. If several readers claim a file, the one
            with the longest ending reads it.
        markers: It claims a folder that holds a file that matches any of these glob patterns. The first reader to
            claim a folder reads it.
        files: Glob patterns for the files that it reads in such a folder. A change to one of these files
            prepares the graph again.
    """

    suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    files: tuple[str, ...] = ("**/*",)


# A reader's name is hashed into the folder names of its stores, so it must never change.
READERS = {
    "tables": Reader("gtscale.data.readers.tables.reader:read", suffixes=TABLE_SUFFIXES + _text(".edges", ".edgelist")),
    "npz": Reader("gtscale.data.readers.npz:read", suffixes=(".npz",)),
    "matrix": Reader("gtscale.data.readers.matrix:read", suffixes=_text(".mtx")),
    "metis": Reader("gtscale.data.readers.metis:read", suffixes=_text(".graph", ".metis")),
    "pyg": Reader("gtscale.data.readers.pyg:read", markers=(SAVED_PYG_FILE,), files=(SAVED_PYG_FILE, "*.npy")),
    "ogbl": Reader(  # Its folders also have the markers of the next two.
        "gtscale.data.readers.ogb_links:read",
        markers=("split/*/valid.pt", "split/*/split_dict.pt"),
        files=("raw/*", "split/*/*.pt"),
    ),
    "ogb-typed": Reader(
        "gtscale.data.readers.ogb_typed:read",
        markers=("raw/triplet-type-list.csv.gz",),
        files=("raw/**/*", "split/**/*.csv.gz"),
    ),
    "ogb": Reader(
        "gtscale.data.readers.ogb:read",
        markers=("raw/edge.csv.gz", "raw/node-label.npz"),
        files=("raw/*", "split/*/*.csv.gz"),
    ),
    "reddit": Reader(
        "gtscale.data.readers.reddit:read", markers=("reddit_data.npz",), files=("reddit_data.npz", "reddit_graph.npz")
    ),
    # Several Planetoid graphs may share a folder, so `locate` finds each by its file `ind.<name>.graph`.
    "planetoid": Reader("gtscale.data.readers.planetoid:read"),
    "synthetic": Reader("gtscale.data.readers.synthetic:read"),  # It reads no file.
}
