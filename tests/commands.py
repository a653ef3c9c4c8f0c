"""Runs the commands in this process, as a user types them."""

import json
import sys
import warnings
from typing import NamedTuple

import pytest

from gtscale.cli import agp, main

TINY = "data.name=synthetic data.synthetic.nodes=60 data.synthetic.degree=4 data.synthetic.features=4"
QUICK = "train.epochs=2 parallel.strategy=single parallel.cluster=cpu.json"


class Ended(NamedTuple):
    status: int
    out: str
    err: str  # with Python's warnings, which the commands print there


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a line such as "gtscale train ..." in an empty folder, whose profile cpu.json spares runs the probe."""
    from gtscale.agp.cluster.schema import write_profile
    from tests.agp.conftest import cluster_with

    monkeypatch.chdir(tmp_path)
    write_profile(cluster_with(1e9, ranks=4), tmp_path / "cpu.json")
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # A command replaces it.

    def run(line):
        name, *words = line.split()
        monkeypatch.setattr(sys, "argv", [name, *words])
        with pytest.raises(SystemExit) as end, warnings.catch_warnings(record=True, action="always") as caught:
            {"gtscale": main, "agp": agp}[name].main()
        out, err = capsys.readouterr()
        return Ended(end.value.code, out, err + "".join(f"warning: {found.message}\n" for found in caught))

    return run


def parse_json(text):
    """Parse as other languages do, which know neither NaN nor Infinity."""
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
