"""What was found while a graph was prepared."""

from collections import Counter
from dataclasses import dataclass, field

from gtscale.data.messages import plural

_NEXT_LINE = "\n" + " " * 15
_MOST_CLASSES = 20


@dataclass(frozen=True)
class Report:
    """The figures that `gtscale prepare` prints. `str(report)` gives its lines."""

    name: str
    store: str
    nodes: int
    edges_given: int
    edges: int
    undirected: bool
    duplicates: int  # Given edges that repeat an earlier one, in the same direction.
    self_loops: int
    in_degree: list[float]  # Least, median, mean, largest.
    out_degree: list[float]
    isolated: int  # Nodes with no edge at all.
    no_incoming: int
    features: int
    features_from: str
    zeros: float
    sparse: bool
    missing_features: int
    edge_features: int
    missing_edge_features: int
    labels: str
    labelled: int
    split: str
    split_sizes: list[int]  # Train, val, test.
    overlapping: int  # Nodes in more than one of them.
    tables: dict[str, dict[str, int]] = field(default_factory=dict)  # Each table's lines, by their kind.
    encodings: dict[str, int] = field(default_factory=dict)  # The last of the features: each encoding's columns.
    expander_edges: int = 0  # They count in `edges`, but not in the degrees or the other figures.
    columns: list[list[str]] = field(default_factory=list)  # The key, name and description of each encoded column.
    node_types: list[str] = field(default_factory=list)  # A line for each.
    relations: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)  # A link job's lines, which replace those about labels.
    class_counts: dict[str, int] = field(default_factory=dict)  # Only `gtscale prepare` takes the time to fill it in.

    def __str__(self) -> str:
        if self.undirected:
            added = self.edges - self.expander_edges - self.edges_given + self.duplicates
            edges = (
                f"undirected: {self.edges_given:,} given, {plural(self.duplicates, 'duplicate')} merged, "
                f"{plural(added, 'reverse edge')} added"
            )
        else:
            edges = f"directed as given, {plural(self.duplicates, 'duplicate')} kept"
        expander = (
            f"{self.expander_edges:,} of the edges; each degree is {self.expander_edges // self.nodes} more than above"
        )
        encodings = ", ".join(f"{width} {name}" for name, width in self.encodings.items())
        tables = {table: _lines(lines) for table, lines in self.tables.items()}
        train, val, test = self.split_sizes
        supervision = self.links or {
            "labels": f"{self.labels}; {self.labelled:,} labelled, {self.nodes - self.labelled:,} unlabelled",
            "classes": _classes(self.class_counts, self.labelled),
            "split": f"{train:,} train, {val:,} val, {test:,} test ({self.split}; {self.overlapping:,} overlapping)",
        }
        rows = {
            "graph": self.name,
            **(
                {"tables": _NEXT_LINE.join(f"{x}: {text}" for x, text in tables.items())} if self.node_types else tables
            ),
            "nodes": f"{self.nodes:,} ({self.isolated:,} isolated, {self.no_incoming:,} with no edge in)",
            "edges": f"{self.edges:,} ({edges}; {plural(self.self_loops, 'self-loop')})",
            "node types": _NEXT_LINE.join(self.node_types),
            "relations": _NEXT_LINE.join(self.relations),
            "in-degree": _degrees(self.in_degree),
            "out-degree": _degrees(self.out_degree),
            "expander": expander if self.expander_edges else "",
            "features": f"{self.features:,} ({self.features_from}; {self.zeros:.1%} zeros, stored "
            f"{'sparse' if self.sparse else 'dense'}; {plural(self.missing_features, 'missing value')})",
            "encodings": encodings and f"the last {sum(self.encodings.values())} of the features ({encodings})",
            "edge features": f"{self.edge_features:,} ({plural(self.missing_edge_features, 'missing value')})"
            if self.edge_features
            else "none",
            "columns": _NEXT_LINE.join(f"{name!r} in {key}: {text}" for key, name, text in self.columns),
            **supervision,
            "store": self.store,
        }
        return "\n".join(f"{key:<15}{text}" for key, text in rows.items() if text)


def _lines(lines: dict[str, int]) -> str:
    others = [plural(lines[kind], kind) for kind in ("header", "title", "comment", "blank line") if lines.get(kind)]
    return f"{plural(lines.get('row', 0), 'row')} of data ({', '.join(others) or 'no other lines'})"


def _classes(counts: dict[str, int], labelled: int) -> str:
    """Return the classes' counts, the largest first. Of very many, those in the middle are left out."""
    entries = [f"{name!r} {count:,} ({count / max(1, labelled):.1%})" for name, count in Counter(counts).most_common()]
    if len(entries) > _MOST_CLASSES:
        entries[_MOST_CLASSES - 5 : -4] = [f"{len(entries) - _MOST_CLASSES + 1:,} more"]
    return f",{_NEXT_LINE}".join(", ".join(entries[k : k + 4]) for k in range(0, len(entries), 4))


def _degrees(values: list[float]) -> str:
    least, median, mean, largest = values
    return f"least {least:,.0f}, median {median:,.0f}, mean {mean:,.1f}, largest {largest:,.0f}"
