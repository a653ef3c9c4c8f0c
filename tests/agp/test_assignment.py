"""Plans and runs under the user's own `parallel.assignment`."""

from pathlib import Path

import pytest

from gtscale.cli.job import load_job
from tests.commands import QUICK, TINY, parse_json
from tests.ranks import launch_forked

JOB = f"{TINY} model.hidden=16 model.layers=1"


def write_owners(ranks):
    Path("owners.txt").write_text("".join(f"{node % ranks}\n" for node in range(60)))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "gp-halo"])
def test_two_ranks_train_with_a_prediction_and_the_losses_of_one(command, strategy):
    write_owners(2)
    job = f"gtscale train {JOB} {QUICK} parallel.assignment=owners.txt"
    done = launch_forked("-m", *job.split(), f"parallel.strategy={strategy}", "output=two", ranks=2)
    assert done.returncode == 0 and "planner failed" not in done.stderr, done.stderr
    assert parse_json(Path("two/summary.json").read_text())["predicted"]["gpus"] == 2

    alone = command(job)
    assert alone.status == 2 and "is not one of this job's ranks" in alone.err
    assert command(f"{job} parallel.assignment=null output=one").status == 0
    one, two = (Path(run, "metrics.jsonl").read_text().splitlines() for run in ("one", "two"))
    assert [parse_json(line)["loss"] for line in two] == pytest.approx([parse_json(line)["loss"] for line in one])


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_plan_is_for_the_files_ranks_or_for_one_rank_without_it(command, ranks):
    write_owners(ranks)
    planned = command(f"agp plan {JOB} parallel.assignment=owners.txt --cluster cpu.json --json")
    assert planned.status == 0, planned.err
    found = {
        (candidate["gpus"], load_job(candidate["command"].partition(" train ")[2].split()).parallel.assignment)
        for candidate in parse_json(planned.out)["candidates"]
    }
    assert found == {(1, None), (ranks, Path("owners.txt"))}
