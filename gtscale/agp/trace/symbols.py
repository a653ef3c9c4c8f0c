"""Tells what a tensor's dimension counts, from its length on two graphs.

Every count grows by a different ratio from one graph to the other, and so does every product of counts. A dimension's
ratio therefore names it, and one that does not grow is a constant.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cache, reduce
from itertools import product

from gtscale.agp.trace.schema import Size, terms_of

SHARD_COUNTS = frozenset({"nodes", "loss_nodes", "rows", "local", "remote", "fetched", "requested", "returned"})
SHARD_COUNTS |= {"copies", "group_copies", "labelled"}
Values = Mapping[str, int | Fraction]


class Polynomial(dict[tuple[str, ...], float]):
    """A sum of products of symbols, as the factor of each product."""

    @classmethod
    def of(cls, size: Size) -> "Polynomial":
        return cls({symbols: factor for factor, symbols in terms_of(size) if factor})

    @classmethod
    def sum(cls, terms: Iterable["Polynomial"]) -> "Polynomial":
        total: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for term in terms:
            for symbols, factor in term.items():
                total[symbols] += factor
        return cls({symbols: factor for symbols, factor in total.items() if factor})

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        pairs = product(self.items(), other.items())
        return Polynomial.sum(Polynomial({tuple(sorted(a + b)): x * y}) for (a, x), (b, y) in pairs)

    def scaled(self, by: float) -> "Polynomial":
        return Polynomial({symbols: by * factor for symbols, factor in self.items() if by})

    def at(self, values: Values) -> Fraction:
        terms = (reduce(lambda x, s: x * values[s], symbols, Fraction(factor)) for symbols, factor in self.items())
        return sum(terms, Fraction())

    @property
    def follows_the_shard(self) -> bool:
        return any(SHARD_COUNTS.intersection(symbols) for symbols in self)

    def __str__(self) -> str:
        return " + ".join("*".join([f"{self[symbols]:.15g}", *symbols]) for symbols in sorted(self)) or "0"


class UnknownSize(Exception):
    """A dimension is no multiple of any count."""


class Matcher:
    """Names the dimensions of two recordings, given the symbols' values in each."""

    def __init__(self, first: Values, second: Values) -> None:
        self._by_ratio: defaultdict[Fraction, list[tuple[Polynomial, Fraction]]] = defaultdict(list)
        self._found: dict[tuple[int, int], Polynomial] = {}
        for size in _candidates():
            if all(symbol in first for symbols in size for symbol in symbols) and (value := size.at(first)):
                self._by_ratio[size.at(second) / value].append((size, value))

    def dimension(self, first: int, second: int) -> Polynomial:
        if (first, second) not in self._found:
            self._found[first, second] = self._match(first, second)
        return self._found[first, second]

    def _match(self, first: int, second: int) -> Polynomial:
        if first == second:
            return Polynomial.of(str(first))
        for spare in (0, 1):  # A graph's offsets have one entry more than it has rows.
            if first > spare:
                for size, value in self._by_ratio.get(Fraction(second - spare, first - spare), []):
                    if (factor := (first - spare) / value).denominator <= 2:  # Some chunks are halves.
                        return size.scaled(float(factor))
        raise UnknownSize(f"a tensor's dimension is {first} on one graph and {second} on another")


@cache
def _candidates() -> list[Polynomial]:
    """Return what a dimension may be a multiple of. Of two that are equal on both graphs, the first is taken."""

    def sizes(*texts: Size) -> list[Polynomial]:
        return list(map(Polynomial.of, texts))

    nodes = sizes("1", "1*nodes", "1*loss_nodes", "1*rows", "1*rows + -1*nodes", "1*fetched", "1*requested")
    pieces, kept = sizes("1*local", "1*remote", "1*local + 1*remote"), sizes("1", "1*kept")
    loops, chunks = sizes("0", "1*rows"), sizes("1", "1*own", "1 + -1*own")
    edges = [Polynomial.sum([a * b, c]) * d for d, c, b, a in product(chunks, loops, kept, pieces)]
    heads = sizes("1", "1*heads", "1*own_heads", "1*heads + -1*own_heads")
    widths = sizes("1", "1*dim", "1*dim + 1", "1*features", "1*outputs", "1*edge_features")
    sources = sizes("1*rows + 1*fetched")  # of a layer that runs in chunks
    typed = sizes("1*copies", "1*group_copies", "1*group_copies + -1*copies", "1*labelled")
    return [a * b * c for a, b, c in product([*nodes, *sizes("1*returned")], heads, widths)] + edges + sources + typed
