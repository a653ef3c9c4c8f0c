"""A random graph, written in a random ordinary way, reads as that graph or is refused. It is never another graph."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from gtscale.errors import UserError
from tests.data.helpers import dataset, write
from tests.data.readers.test_edge_lists import PACKERS

IDS = [
    [str(k) for k in range(12)],
    ["007", "7", "1", "2", "10", "1e3", "9007199254740993", "-4"],
    ["ann", "Bo", "Zoë", "NA", "null", "x_1", "True", "東京"],
    ["#cats", "%50", "#1", "@al", "dogs", "c#"],
    ["Ann Lee", "Lee, Ann", "a;b", "O'Neil", 'the "one"', "a|b", "A  B"],
]
ENDS = [("source", "target"), ("From", "To"), ("src_id", "dst_id"), ("page", "page"), ("u", "v")]
GRAPHS_IN_A_TEST = 40


@dataclass
class Spelling:
    """One way to write a table."""

    draw: random.Random
    separator: str
    header: bool

    def cell(self, value, quotes_all):
        text = value if isinstance(value, str) else self.draw.choice([f"{value}", f"{value:.4f}", f"{value:e}"])
        needs_quotes = any(mark in text for mark in (self.separator, '"')) or (not self.header and text[0] in "#%")
        return '"' + text.replace('"', '""') + '"' if quotes_all or needs_quotes else text

    def save(self, path, names, rows):
        """Write the table. Return its keys in the config, and the number of its lines."""
        draw, quotes_all = self.draw, self.draw.random() < 0.2
        gaps, margins = [self.separator], [""]
        if self.separator == " " and draw.random() < 0.6:
            gaps, margins = [" ", "  ", "    "], ["", "", " "]
        lines = draw.sample(["# Links from here to there", "% 12 4 4", "#", ""], draw.randint(0, 3))
        if self.header:
            lines += draw.choice([[], [], ["Export"]])
        for row in [names] * self.header + rows:
            first, *others = (self.cell(value, quotes_all) for value in row)
            lines.append(draw.choice(margins) + first + "".join(draw.choice(gaps) + x for x in others))
            lines[-1] += draw.choice(margins)
            if draw.random() < 0.1:
                lines.append("" if self.header else draw.choice(["", "# more", "% the next day"]))
        end, encoding = draw.choice(["\n", "\r\n"]), draw.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
        content = (end.join(lines) + (draw.choice([end, ""]) if lines[-1] else end)).encode(encoding)
        packing = draw.choice(["", "", *PACKERS])
        path = path.with_name(draw.choice([str.lower, str.upper])(path.name + packing))
        keys = {"path": write(path, PACKERS.get(packing, bytes)(content))}
        keys |= {"encoding": encoding} if encoding == "utf-16" else {}
        return keys | ({} if self.header else {"header": False}), len(lines)


def random_job(draw, folder):
    """Write a graph. Return its keys, its weighted edges, its nodes' features and its tables' numbers of lines."""

    def spelling():
        return Spelling(draw, draw.choice(",\t;|  "), draw.random() < 0.6)

    ids = draw.sample(pool := draw.choice(IDS), draw.randint(2, len(pool)))
    edges = [(*draw.choices(ids, k=2), draw.randint(1, 9999) / 4) for _ in range(draw.choice([1, 3, 10, 90]))]
    ends, how = draw.choice(ENDS), spelling()
    table, lines = how.save(folder / "e.txt", [*ends, "weight"], edges)
    table |= {"features": draw.choice(["weight", "3"]) if how.header else "3"}
    table |= {"source": "1", "target": "2"} if ends in ENDS[3:] or draw.random() < 0.3 else {}
    keys, counts, features = {"edges": table}, {"edge table": lines}, None
    if draw.random() < 0.5:
        features, how = {name: [draw.randint(-99, 99) / 2, draw.randint(1, 9)] for name in ids}, spelling()
        rows = [(name, *values) for name, values in features.items()]
        table, counts["node table"] = how.save(folder / "n.csv", ["id", "x", "y"], rows)
        keys["nodes"] = table | {"features": "*"} | ({} if how.header else {"id": "1"})
    return keys, sorted(edges), features, counts


@pytest.mark.parametrize("seed", range(5))
def test_a_graph_reads_the_same_however_it_is_spelled(tmp_path, seed):
    refusals = []
    for number in range(seed * GRAPHS_IN_A_TEST, (seed + 1) * GRAPHS_IN_A_TEST):
        keys, edges, features, lines = random_job(random.Random(number), tmp_path / str(number))
        try:
            data = dataset(**keys)
        except UserError as error:
            refusals.append(str(error))
            continue
        ids, targets = data.ids().to_pylist(), np.repeat(np.arange(data.num_nodes), np.diff(data.offsets))
        found = zip(data.sources, targets, data.edge_features[:, 0].tolist(), strict=True)
        assert sorted((ids[a], ids[b], weight) for a, b, weight in found) == edges, keys
        if features:
            assert dict(zip(ids, data.features.tolist(), strict=True)) == features, keys
        assert {table: sum(kinds.values()) for table, kinds in data.report.tables.items()} == lines, keys
    assert len(refusals) <= GRAPHS_IN_A_TEST // 10, refusals  # Refusing everything would pass the rest.
