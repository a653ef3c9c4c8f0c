"""A script under torchrun, which fits and predicts several times, and survives its mistakes."""

import json
from pathlib import Path

import pandas as pd
import pytest

import gtscale
from tests.api.conftest import QUICK, pyg_graph
from tests.api.test_fit import seeded_net, smoothed, two_rates, weighted_f1
from tests.conftest import ROOT
from tests.ranks import launch, launch_forked

pytestmark = pytest.mark.slow

START = f"""
import json, os, sys
sys.path.insert(0, {str(ROOT)!r})
import torch, gtscale
from tests.api.test_fit import *
rank, graph = int(os.environ["RANK"]), pyg_graph()
"""
SEVERAL_CALLS = """
if sys.argv[1] == "own group":
    torch.distributed.init_process_group("gloo")
raised = []
for words, options in [(["model.args.x=1"], {}), (["output=cpu.json/run"], {}), ([], {"callbacks": [Events(2)]})]:
    try:
        gtscale.fit(SMALL, *words, data=graph, **options)
    except Exception as error:
        raised.append(type(error).__name__)
model, events = seeded_net() if rank == 0 else Net(), Events()
objects = {"model": model, "loss": smoothed, "metric": weighted_f1, "optimizer": two_rates}
run = gtscale.fit(QUICK, "output=ranks", data=graph, callbacks=[events], **objects)
run.predict(data=pyg_graph(1)).to_parquet(f"{rank}.parquet")
found = {"raised": raised, "events": len(events.seen), "val": run.summary["val"], "bias": model.norm.bias.tolist()}
Path(f"{rank}.json").write_text(json.dumps(found))
"""
FAILS_ALONE = """
def loss(outputs, labels):
    return smoothed(outputs, labels) * (1 / (1 - rank))
try:
    gtscale.fit(SMALL, data=graph, loss=loss)
except ZeroDivisionError:
    print("caught on rank", rank)
"""
PREDICTS_ALONE = """
import time, gtscale.runtime.watchdog.watchdog
gtscale.runtime.watchdog.watchdog._PATIENCE_SECONDS = 0.5
run = gtscale.fit(SMALL, data=graph)
time.sleep(3 * rank)
run.predict()
"""


@pytest.mark.parametrize(("start", "ranks", "group"), [(launch, 2, "gtscale's group"), (launch_forked, 3, "own group")])
def test_a_script_on_several_ranks_gives_what_one_does(start, ranks, group):
    Path("script.py").write_text(START + SEVERAL_CALLS)
    done = start("script.py", group, ranks=ranks)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert f"{ranks} ranks give the outputs and gradients of one" in done.stdout

    objects = {"model": seeded_net(), "loss": smoothed, "metric": weighted_f1, "optimizer": two_rates}
    alone = gtscale.fit(QUICK, data=pyg_graph(), **objects)
    assert gtscale.load("ranks").metrics.loss.tolist() == pytest.approx(alone.metrics.loss.tolist(), rel=1e-5)
    for rank in range(ranks):
        found = json.loads(Path(f"{rank}.json").read_text())
        assert found["raised"] == ["UserError", "UserError", "RuntimeError" if rank else "ZeroDivisionError"]
        assert found["events"] == (0 if rank else 6) and found["val"] == alone.summary["val"]
        assert found["bias"] == pytest.approx(alone.model.norm.bias.tolist(), abs=1e-6)
        pd.testing.assert_frame_equal(pd.read_parquet(f"{rank}.parquet"), alone.predict(data=pyg_graph(1)), atol=1e-5)


def test_ranks_that_wait_for_one_that_has_raised_end_and_say_why():
    Path("script.py").write_text(START + FAILS_ALONE)
    done = launch_forked("script.py", ranks=2)
    assert done.returncode == 1 and "caught on rank 1" in done.stdout
    assert done.stderr.count("raised ZeroDivisionError('division by zero') in epoch 1. The other ranks were") == 1


def test_a_rank_that_predicts_without_the_others_says_what_it_waits_for():
    Path("script.py").write_text(START + PREDICTS_ALONE)
    done = launch_forked("script.py", ranks=2)
    assert done.returncode == 0 and done.stderr.count("rank 0 is waiting for the other ranks") == 1, done.stderr
