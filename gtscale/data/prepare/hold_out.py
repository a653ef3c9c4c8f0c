"""Splitting the links of a link job, and taking the held-out ones out of the edges before those are written.

The edges of the predicted relation are set aside on disk while their distinct links are sorted and split. They are
then handed on without the held-out pairs, in either direction, so that no degree or statistic ever sees those.
"""

from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import numpy as np

from gtscale.config import DataConfig
from gtscale.data.arrays import Array
from gtscale.data.graph_types import Relation, mirror_of, relation_text
from gtscale.data.links import StoredLinks
from gtscale.data.prepare.link_keys import SortedKeys, find, to_keys
from gtscale.data.prepare.link_splits import LinkWriter
from gtscale.data.prepare.source_graph import SourceGraph
from gtscale.data.readers.tables.pairs import read_split
from gtscale.data.readers.tables.reading import Reading
from gtscale.data.source import EdgeChunk, EdgeSet, Origin
from gtscale.data.store.npy import memory_map, save_array
from gtscale.errors import UserError

_LEAKING_SHARE = 0.9  # A relation that joins this share of the held-out pairs probably repeats the predicted one.


class HeldOut(NamedTuple):
    """What the manifest and the report say of the links."""

    stored: StoredLinks
    lines: dict[str, str]


def hold_out(graph: SourceGraph, origin: Origin, config: DataConfig, folder: Path, scratch: Path) -> HeldOut:
    """Write the links to `folder`, and change the graph's edge sets so that they leave out the held-out ones."""
    relation, mirror = _chosen_relations(graph, config, str(origin.path))
    edges = graph.edge_sets[relation]
    ends = graph.ends(edges)
    one_set, given = ends[0] is ends[1], edges.links
    if config.links.paths:
        reading = Reading(scratch, integer_ids=config.integer_ids, warnings=edges.warnings)
        given = read_split(config, relation, ends, reading)

    own = Path(mkdtemp(dir=scratch))
    spool = _Spool(edges.chunks, own)
    links = SortedKeys((_keys_without_loops(chunk, one_set) for chunk in spool), own)
    if origin.transforms is not None:
        symmetric = origin.transforms.symmetric_links
    else:
        symmetric = one_set and (graph.undirected or 0 < len(links.keys) == 2 * links.pairs)
    sources, targets = map(graph.numbers, ends)
    writer = LinkWriter(links, ends, (sources.start, targets.start), symmetric, edges.warnings, folder, own)
    if origin.transforms is not None:
        held = writer.keep_all()
    elif given is not None:
        held = writer.copy(given)
    else:
        held = writer.draw(config.fractions, config.split, str(origin.path))

    edges.chunks = spool
    for other in graph.edge_sets.values():
        other_ends = graph.ends(other)
        if {x.node_type for x in other_ends} == {x.node_type for x in ends} and len(held):
            places = partial(_places, held=held, one_set=one_set, is_flipped=other_ends[0] is not ends[0])
            if other.relation in (relation, mirror):
                other.chunks = _without(other.chunks, places)
            else:
                other.chunks = _warning_of_leak(other.chunks, places, len(held), other)

    relation_at, mirror_at = (None if x is None else graph.relations.index(x) for x in (relation, mirror))
    stored = StoredLinks(
        [sources.start, sources.stop], [targets.start, targets.stop], relation_at, mirror_at, symmetric, writer.per_link
    )
    return HeldOut(stored, writer.lines(relation))


def _chosen_relations(graph: SourceGraph, config: DataConfig, where: str) -> tuple[Relation | None, Relation | None]:
    """Return the relation whose links are predicted, and any other that holds their reverses."""
    options, given = config.links, [relation for relation in graph.edge_sets if relation is not None]
    if not graph.is_typed:
        if options.type or options.reverse:
            key = "type" if options.type else "reverse"
            raise UserError(f"data.links.{key} names a relation, but {where} has no types. Remove the key.")
        return None, None

    if options.type is not None:
        relation = _named(options.type, given, "type")
    elif len(given) == 1 or (len(given) == 2 and mirror_of(given[0], given)):
        relation = min(given, key=lambda x: len(x[1]))  # Not the one with `rev_` before its name.
    else:
        raise UserError(
            f"{where} has several relations: {', '.join(map(relation_text, given))}. "
            "Set data.links.type to the name of the one whose links are to be predicted."
        )
    if options.reverse is None:
        return relation, mirror_of(relation, graph.relations)
    mirror = _named(options.reverse, given, "reverse")
    if mirror == relation or {mirror[0], mirror[2]} != {relation[0], relation[2]}:
        raise UserError(
            f"data.links.reverse is {relation_text(mirror)}, which cannot repeat the links of "
            f"{relation_text(relation)}. Name another relation between the same types, or remove the key."
        )
    if (by_name := mirror_of(relation, given)) not in (None, mirror):
        raise UserError(
            f"data.links.reverse is {mirror[1]}, but {by_name[1]} repeats the links of {relation[1]} too, and held-out "
            "links can leave only one further relation. Leave one of the two out of the graph."
        )
    if graph.undirected and relation[0] != relation[2] and mirror != by_name:
        raise UserError(
            f"data.links.reverse says that {mirror[1]} repeats {relation[1]}, but data.undirected adds the reverse of "
            f"each once more. Leave out {mirror[1]} and that key, or name the relation rev_{relation[1]}."
        )
    return relation, mirror


def _named(name: str, relations: list[Relation], key: str) -> Relation:
    """Return the relation of that name. Where several share a name, `source__name__target` tells them apart."""
    found = [relation for relation in relations if name in (relation[1], "__".join(relation))]
    if len(found) > 1:
        choices = " or ".join("__".join(relation) for relation in found)
        raise UserError(f"data.links.{key}: several relations are named {name!r}. Set it to {choices}.")
    if not found:
        names = list(dict.fromkeys(relation[1] for relation in relations))
        close = get_close_matches(name, names, n=1)
        fix = f"Did you mean {close[0]}?" if close else "Name one of them."
        raise UserError(f"data.links.{key} is {name!r}, but the given relations are {', '.join(names)}. {fix}")
    return found[0]


class _Spool:
    """Chunks of edges that are set aside in `folder`, so that they can be iterated more than once."""

    def __init__(self, chunks: Iterable[EdgeChunk], folder: Path) -> None:
        self._files: list[list[Path]] = []
        for number, chunk in enumerate(chunks):
            parts = [part for part in chunk if part is not None]
            self._files.append([folder / f"chunk-{number}-{k}.npy" for k in range(len(parts))])
            for path, part in zip(self._files[-1], parts, strict=True):
                save_array(path, part)

    def __iter__(self) -> Iterator[EdgeChunk]:
        return (EdgeChunk(*map(memory_map, files)) for files in self._files)


def _keys_without_loops(chunk: EdgeChunk, one_set: bool) -> Array:
    keys = to_keys(chunk.sources, chunk.targets, one_set)
    return keys[chunk.sources != chunk.targets] if one_set else keys


def _places(chunk: EdgeChunk, held: Array, one_set: bool, is_flipped: bool) -> Array:
    """Return the position of each edge's pair among the `held` pairs, or -1."""
    sources, targets = (chunk.targets, chunk.sources) if is_flipped else chunk[:2]
    return find(held, to_keys(sources, targets, one_set) >> 1)


def _without(chunks: Iterable[EdgeChunk], places: Callable[[EdgeChunk], Array]) -> Iterator[EdgeChunk]:
    """Yield the edges that join no held-out pair."""
    for chunk in chunks:
        kept = places(chunk) < 0
        yield EdgeChunk(*(part[kept] for part in chunk if part is not None))


def _warning_of_leak(
    chunks: Iterable[EdgeChunk], places: Callable[[EdgeChunk], Array], held: int, edges: EdgeSet
) -> Iterator[EdgeChunk]:
    """Yield all edges of another relation, and warn if they join nearly all of the `held` pairs."""
    is_joined = np.zeros(held, bool)
    for chunk in chunks:
        found = places(chunk)
        is_joined[found[found >= 0]] = True
        yield chunk
    if is_joined.mean() >= _LEAKING_SHARE and edges.relation is not None:
        edges.warnings.append(
            f"The relation {relation_text(edges.relation)} joins {is_joined.mean():.0%} of the held-out pairs, so it "
            f"may give them away. If it repeats the predicted links, set data.links.reverse={edges.relation[1]}."
        )
