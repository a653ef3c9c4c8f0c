import csv
import sys

import pytest

from tests.conftest import ROOT
from tests.ranks import launch


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the experiment forks after importing torch")
def test_a_sample_of_the_seeded_faults_ends_well(tmp_path):
    done = launch("-m", "experiments.faults", "--seeded", 24, "--out", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    with (tmp_path / "seeded.csv").open() as file:
        *kinds, total = csv.DictReader(file)
    assert len(kinds) >= 6 and (total["cases"], total["failed"]) == ("24", "0")
    assert int(total["killed"]) and int(total["message"])
