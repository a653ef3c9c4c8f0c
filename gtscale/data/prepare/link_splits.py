"""Writing the training, validation and test links, which are drawn at random or copied from a given split."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path

import numpy as np

from gtscale.data.arrays import Array, chunk_slices
from gtscale.data.graph_types import Relation, relation_text
from gtscale.data.hashing import id_hashes, seeded_hash
from gtscale.data.messages import plural
from gtscale.data.prepare.link_keys import SortedKeys, distinct, find, from_keys, smallest, to_keys
from gtscale.data.source import LinkSplit, NodeSet
from gtscale.data.store.npy import memory_map, row_writer
from gtscale.errors import UserError

_HELD_OUT = ("val", "test")
_PARTS = ("train", *_HELD_OUT)
_NO_PAIRS = np.zeros(0, np.int64)


class LinkWriter:
    """Writes the link arrays of a store to `folder`.

    Call one of `keep_all`, `draw` and `copy`. Each returns the sorted pairs that must leave the graph's edges.
    The graph's `links` join the node sets `ends`, whose nodes are numbered from `firsts` in the store.

    Attributes:
        per_link: Under "val" and "test", how many negatives each link has, if it has its own.
    """

    def __init__(
        self,
        links: SortedKeys,
        ends: tuple[NodeSet, NodeSet],
        firsts: tuple[int, int],
        symmetric: bool,
        warnings: list[str],
        folder: Path,
        scratch: Path,
    ) -> None:
        self._links, self._ends, self._firsts, self._symmetric = links, ends, np.array(firsts), symmetric
        self._warnings, self._folder, self._scratch = warnings, folder, scratch
        self._one_set = ends[0] is ends[1]
        self._how = ""
        self.per_link: dict[str, int] = {}

    def keep_all(self) -> Array:
        """Make all links training links, as in a new graph."""
        self._how = "none held out"
        self._write("train", map(from_keys, self._pieces()))
        for part in _HELD_OUT:
            self._write(part, [])
        return _NO_PAIRS

    def draw(self, fractions: Sequence[float], seed: int, where: str) -> Array:
        """Split the pairs by a hash of the seed and of each pair's two ids, which ignores the order of the rows."""
        self._how, count = f"random, seed {seed}", self._links.pairs
        val, test = (round(share * count) for share in fractions[1:])
        if count <= val + test or (fractions[1] and not val) or (fractions[2] and not test):
            raise UserError(
                f"{where} has {plural(count, 'link')}, which is too few to hold out {fractions[1]:.0%} and "
                f"{fractions[2]:.0%} of them. Give more edges, or change data.fractions."
            )
        of_sources = _id_hashes(self._ends[0])
        of_targets = of_sources if self._one_set else _id_hashes(self._ends[1])

        def hashes(keys: Array) -> Array:
            sources, targets = from_keys(keys).T
            first, second = of_sources[sources], of_targets[targets]
            if self._one_set:
                first, second = np.minimum(first, second), np.maximum(first, second)
            return seeded_hash(seeded_hash(first, seed) ^ second, seed)

        # The test links have the lowest hashes, so they stay the same when the validation share changes.
        bounds = smallest(lambda: (hashes(distinct(keys & ~1)) for keys in self._pieces()), [test, test + val])
        with ExitStack() as files:
            adders = [files.enter_context(row_writer(self._path(part), np.int64, 2)) for part in _PARTS[::-1]]
            add_held = files.enter_context(row_writer(self._scratch / "held.npy", np.int64))
            for keys in self._pieces():
                parts = np.searchsorted(bounds, hashes(keys), side="right")
                for number, add in enumerate(adders):
                    if len(chosen := keys[parts == number]):
                        add(from_keys(chosen) + self._firsts)
                add_held(distinct(keys[parts < 2] >> 1))
        return memory_map(self._scratch / "held.npy")

    def copy(self, given: LinkSplit) -> Array:
        """Take a given split, and raise `UserError` if its parts do not fit together."""
        self._how = "given"
        for part, chunks in given.pairs.items():
            self._write(part, chunks)
            if not len(self._read(part)):
                raise UserError(f"{given.where[part]} holds no pairs. Give it a source and a target in each row.")
        keys = {part: distinct(np.sort(np.concatenate(list(self._keys(part))))) for part in _HELD_OUT}
        held = _NO_PAIRS if given.recurring else distinct(np.sort(np.concatenate(list(keys.values())) >> 1))

        if "train" not in given.pairs:
            self._write("train", (from_keys(piece[find(held, piece >> 1) < 0]) for piece in self._pieces()))
            if not len(self._read("train")):
                raise UserError(f"Every edge is in {given.where['val']} or {given.where['test']}. Leave some to train.")
        else:
            self._check_training_links(given.where["train"])
        for one, other in combinations(_PARTS, 2):
            if one in given.pairs:
                self._check_apart(one, other, keys[other], given)
                self._check_reverses(one, other, keys[other], given)
        for part in _HELD_OUT:
            if f"{part}_negatives" in given.pairs:
                self._check_negatives(part, keys[part], given)
        return held

    def lines(self, relation: Relation | None) -> dict[str, str]:
        """Return the report's lines about what was written."""
        sizes = ", ".join(f"{len(self._read(part)):,} {part}" for part in _PARTS)
        kind = relation_text(relation) if relation else ""
        if self._one_set:
            kind += f"{', ' if kind else ''}{'undirected' if self._symmetric else 'directed'}"
        negatives = []
        for part in _HELD_OUT:
            if part in self.per_link:
                negatives.append(f"{part}: {self.per_link[part]:,} for each link")
            elif self._path(f"{part}_negatives").exists():
                negatives.append(f"{part}: {len(self._read(f'{part}_negatives')):,} that all links share")
            else:
                negatives.append(f"{part}: drawn at random")
        return {"links": f"{sizes} ({self._how}); {kind}", "negatives": "; ".join(negatives)}

    def _pieces(self) -> Iterator[Array]:
        """Yield the keys of the graph's links, of which a symmetric one has one."""
        return (distinct(keys & ~1) if self._symmetric else keys for keys in self._links.pieces())

    def _path(self, part: str) -> Path:
        return self._folder / f"link_{part}.npy"

    def _write(self, part: str, chunks: Iterable[Array]) -> None:
        with row_writer(self._path(part), np.int64, 2) as append:
            for pairs in filter(len, chunks):
                append(pairs + self._firsts)

    def _read(self, part: str) -> Array:
        return memory_map(self._path(part))

    def _keys(self, part: str) -> Iterator[Array]:
        """Yield the keys of what was written for `part`. The two directions of a symmetric link have the same."""
        for rows in chunk_slices(len(self._read(part)), 2):
            sources, targets = (self._read(part)[rows] - self._firsts).T
            keys = to_keys(sources, targets, self._one_set)
            yield keys & ~1 if self._symmetric else keys

    def _among(self, part: str, keys: Array) -> tuple[int, str]:
        """Return how many pairs of `part` have one of the sorted `keys`, and the ids of the first."""
        count, example = 0, ""
        for own in self._keys(part):
            found = own[find(keys, own) >= 0]
            if len(found) and not count:
                ends = zip(self._ends, from_keys(found[:1])[0].tolist(), strict=True)
                example = " to ".join(repr(nodes.text_ids()[number].as_py()) for nodes, number in ends)
            count += len(found)
        return count, example

    def _check_apart(self, one: str, other: str, keys: Array, given: LinkSplit) -> None:
        count, example = self._among(one, keys)
        if not count:
            return
        problem = f"{given.where[one]} and {given.where[other]} share {plural(count, 'link')}, such as {example}"
        if not given.published:
            raise UserError(f"{problem}. Keep each link in one of {one} and {other}.")
        self._warnings.append(f"{problem}. The published split is kept as it is.")

    def _check_reverses(self, one: str, other: str, keys: Array, given: LinkSplit) -> None:
        if self._symmetric or not self._one_set or given.published:
            return
        count, example = self._among(one, np.sort(keys ^ 1))
        if count:
            self._warnings.append(
                f"{given.where[one]} has {plural(count, 'link')} whose reverse is in {given.where[other]}, such as "
                f"{example}. That may give the one away, so keep both directions in the same table."
            )

    def _check_training_links(self, where: str) -> None:
        absent = 0
        for keys in self._keys("train"):
            sources, targets = from_keys(keys).T
            is_edge = (find(self._links.keys, keys) >= 0) | (find(self._links.keys, keys ^ 1) >= 0)
            absent += int(np.count_nonzero(~is_edge & ((sources != targets) | (not self._one_set))))
        if absent:
            self._warnings.append(
                f"{where}: no edge joins {plural(absent, 'pair')} of these, so training scores them but passes no "
                "messages over them. If that is not meant, add them to the edges."
            )

    def _check_negatives(self, part: str, positives: Array, given: LinkSplit) -> None:
        """Find out whether each link has its own negatives, and warn of any that is a link itself."""
        name = f"{part}_negatives"
        links, negatives = self._read(part), self._read(name)
        each, rest = divmod(len(negatives), len(links))
        if given.per_link and rest:
            raise UserError(
                f"{given.where[name]} has {plural(len(negatives), 'row')}, which is not a multiple of the "
                f"{plural(len(links), 'link')} in {given.where[part]}. Give each link equally many negatives, or set "
                "data.links.per_link=false if all links share them."
            )
        if given.per_link or (given.per_link is None and each > 1 and not rest and _share_ends(links, negatives)):
            self.per_link[part] = each
        count, example = self._among(name, positives)
        if count and not given.published:
            self._warnings.append(
                f"{given.where[name]} has {plural(count, 'pair')} that {given.where[part]} lists as a link, such as "
                f"{example}. A link that is ranked against itself lowers the scores."
            )


def _id_hashes(nodes: NodeSet) -> Array:
    if isinstance(nodes.ids, int):
        return np.arange(nodes.count, dtype=np.uint64)
    return np.concatenate(list(id_hashes(nodes.ids)))


def _share_ends(links: Array, negatives: Array) -> bool:
    """Tell whether each negative has an end of the link to which it would belong, if each link had its own."""
    grouped = negatives.reshape(len(links), -1, 2, 1)
    chunks = chunk_slices(len(links), 4 * grouped.shape[1])
    return all((grouped[rows] == links[rows, None, None]).any(axis=(2, 3)).all() for rows in chunks)
