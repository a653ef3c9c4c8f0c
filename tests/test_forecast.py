"""The example that forecasts with an encoder, a processor and a decoder."""

import re

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.ranks import launch_forked


def figures(folder, *options, ranks=1):
    done = launch_forked(ROOT / "examples" / "forecast.py", folder, "--epochs=3", *options, ranks=ranks)
    assert done.returncode == 0, done.stderr
    return [float(number) for number in re.findall(r"\d+\.\d+", done.stdout)]


def test_it_beats_the_last_value_with_the_same_losses_on_one_rank_and_on_two_by_two(tmp_path):
    """A wave travels round a ring of 12 sensors. An epoch's last batch has an odd number of windows."""
    sensors, times = np.arange(12), np.arange(202)[:, None]
    speeds = 50 + 10 * np.sin(0.5 * times + sensors) + np.random.default_rng(0).normal(size=(202, 12))
    np.savetxt(tmp_path / "los_speed.csv", np.vstack([sensors, speeds]), delimiter=",")
    np.savetxt(tmp_path / "los_adj.csv", np.roll(np.eye(12), 1, 1), delimiter=",")
    errors = [speeds[last + ahead] - speeds[last] for last in range(161 + 11, 202 - 4) for ahead in (1, 2, 3)]

    *losses, score, repeated = alone = figures(tmp_path)
    assert len(losses) == 6 and score < 0.7 * repeated
    assert repeated == pytest.approx(np.sqrt(np.square(errors).mean()), abs=1e-3)
    assert figures(tmp_path, "--sample-groups=2", ranks=4) == pytest.approx(alone, rel=1e-4, abs=1e-3)
