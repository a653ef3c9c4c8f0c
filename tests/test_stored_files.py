"""What the commands do with damaged files, with outputs that name their inputs, and on a full disk."""

import gc
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from experiments.support.fault_jobs import JOBS, write_sources
from experiments.support.fault_rig import Rig, small_disk
from gtscale.data import save_pyg
from gtscale.data.store import checksums
from gtscale.errors import UserError
from gtscale.runs.folder import RunFolder
from tests.ranks import exit_code, forked, launch_forked
from tests.released.write_fixtures import FIXTURES

TRAIN, PLAN = "gtscale train job.yaml", "agp plan job.yaml --max-gpus 1"
READERS = TRAIN, "gtscale prepare job.yaml", "gtscale predict run", "gtscale verify job.yaml", PLAN


@pytest.fixture
def succeed(command):
    """Run a line that must succeed, and return its warnings."""

    def run(line):
        ended = command(line)
        assert ended.status == 0, ended.err
        return ended.err

    return run


@pytest.fixture
def refuse(command):
    """Run a line that must be refused, and return its message."""

    def run(line):
        ended = command(line)
        assert (ended.status, ended.err.count("error: ")) == (2, 1), (line, ended.err)
        return ended.err

    return run


@pytest.fixture
def trained(succeed, tmp_path):
    write_sources(tmp_path)
    Path("job.yaml").write_text(JOBS["tables"][0].replace("../", "") + "train: {epochs: 2, device: cpu}\noutput: run")
    succeed(TRAIN)


@pytest.fixture
def fill(tmp_path):
    """Make the folder `out` a small disk. Return a function that fills it but for one page."""
    with ExitStack() as stack:
        try:
            fill_up = stack.enter_context(small_disk(tmp_path / "out"))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("mounting a tmpfs needs root")
        yield lambda: os.truncate(ballast := fill_up(), ballast.stat().st_size - 4096)


def flip(path, place=-1):
    with path.open("rb+") as file:
        file.seek(place, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(place, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def test_every_command_refuses_a_flipped_bit_in_any_stored_array(trained, refuse):
    arrays = list(Path("store").glob("*/*.npy"))
    assert len(arrays) == 9
    for path in arrays:
        flip(path)
        for line in READERS:
            assert f"/{path.name} is damaged" in refuse(line)
        flip(path)


@pytest.mark.parametrize(("old", "new"), [('"labels"', '"lacels"'), ('"labels": [', '"labels": [1')])
def test_damage_to_the_checksums_themselves_is_named(trained, refuse, old, new):
    edit(next(Path("store").glob("*/checksums.json")), old, new)
    assert "checksums.json" in refuse("gtscale predict run")


def test_a_changed_manifest_is_not_believed(trained, succeed):
    succeed("gtscale predict run --out before.csv")
    edit(next(Path("store").glob("*/store.json")), '"x"', '"w"')
    assert "is damaged, so the graph is prepared again" in succeed("gtscale predict run --out after.csv")
    assert Path("after.csv").read_bytes() == Path("before.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "strategy"), [("features", "gp-halo"), ("edge_features", "gp-a2a")])
def test_large_features_are_checked_by_the_ranks_that_read_them(succeed, name, strategy):
    sizes = {"features": "nodes: 4200, degree: 2, features: 4096", "edge_features": "nodes: 4000, degree: 70"}[name]
    Path("job.yaml").write_text(
        f"data: {{name: synthetic, synthetic: {{{sizes}, edge_features: 64}}, store: store}}\n"
        "model: {layers: 1, hidden: 8, heads: 2}\nparallel: {cluster: cpu.json}\ntrain: {epochs: 1, device: cpu}"
    )
    succeed("gtscale prepare job.yaml")
    (path,) = Path("store").glob(f"*/{name}.npy")
    assert path.stat().st_size > checksums.SMALL_BLOCKS * checksums.BLOCK_BYTES
    flip(path)
    done = launch_forked("-m", *TRAIN.split(), f"parallel.strategy={strategy}", ranks=2)
    assert (done.returncode, done.stderr.count(f"/{name}.npy is damaged")) == (2, 1), done.stderr


def test_a_damaged_folder_of_save_pyg_is_refused(succeed, refuse):
    graph = Data(x=torch.eye(3).to_sparse(), edge_index=torch.tensor([[0, 1], [1, 2]]), y=torch.tensor([0, 1, 0]))
    prepare = "gtscale prepare data.path=graph data.store=store"
    for path in sorted(save_pyg(graph, "graph").glob("*.npy")):
        flip(path)
        assert f"{path.name} does not match its checksum" in refuse(prepare)
        save_pyg(graph, "graph")
    edit("graph/gtscale-graph.json", "[3, 3]", "[3, 7]")
    assert "Call save_pyg again" in refuse(prepare)
    save_pyg(graph, "graph")
    succeed(prepare)


def test_a_changed_number_in_a_profile_is_warned_of(succeed):
    plan = "agp plan --nodes 1000 --edges 5000 --max-gpus 1 --cluster cpu.json"
    assert "edited or damaged" not in succeed(plan)
    edit("cpu.json", '"memory_bytes": ', '"memory_bytes": 1')
    assert "the profile cpu.json was edited or damaged" in succeed(plan)


def test_damaged_weights_are_refused_until_training_restores_them(trained, succeed, refuse):
    succeed("gtscale predict run --out before.csv")
    zero_the_end(Path("run/best.safetensors"))
    assert "best.safetensors (it does not match its checksum)" in refuse("gtscale predict run --out after.csv")
    succeed(TRAIN)
    succeed("gtscale predict run --out after.csv")
    assert Path("after.csv").read_bytes() == Path("before.csv").read_bytes()


def test_the_first_releases_files_are_compared_with_its_checkpoint(succeed, refuse, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    run = Path("runs/synthetic-b40eeea9")
    assert "warning" not in succeed(f"gtscale report {run}")
    edit(run / "summary.json", '"nodes": 1', '"nodes": 3')
    assert "summary.json was edited or damaged" in succeed(f"gtscale report {run}")
    zero_the_end(run / "best.safetensors")
    assert "differs from the copy in the checkpoint" in refuse(f"gtscale predict {run}")


def test_only_a_config_that_gives_the_weights_another_meaning_is_refused(trained, succeed, refuse):
    edit("run/config.yaml", "attention_dropout: 0.1", "attention_dropout: 0.2")
    assert "warning" not in succeed("gtscale predict run")
    edit("run/config.yaml", "precision: fp32", "precision: bf16")
    assert "train.precision is bf16, not fp32" in succeed("gtscale predict run")
    edit("run/config.yaml", "heads: 2", "heads: 4")
    assert "model.heads is 4, not 2. Undo the change to run/config.yaml" in refuse("gtscale predict run")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("metrics.jsonl", '"loss": ', '"loss": 1'),
        ("summary.json", '"best_epoch": ', '"best_epoch": 1'),
        ("config.yaml", "seed: 0", "seed: 1"),
    ],
)
def test_a_changed_number_in_a_runs_text_is_warned_of(trained, succeed, name, old, new):
    edit(f"run/{name}", old, new)
    warning = f"{name} was edited or damaged"
    assert warning in succeed(f"{PLAN} --calibrate run")
    assert (warning in succeed(f"{TRAIN} train.epochs=3")) == (name == "metrics.jsonl")
    assert (warning in succeed("gtscale report run")) == (name == "metrics.jsonl")  # The others were written anew.


def test_no_output_replaces_an_input(trained, refuse):
    shutil.copy("nodes.csv", "moved.csv")
    os.link("edges.csv", "linked.csv")
    Path("alias").symlink_to(".")
    Path("plan.svg").symlink_to("job.yaml")
    Path("parts").mkdir()
    shutil.copy("edges.csv", "parts/0.csv")
    before = {path: path.read_bytes() for path in (*Path().glob("*.*"), Path("parts/0.csv"))}
    for line in (
        "gtscale predict run --out nodes.csv",
        "gtscale predict run --out alias/edges.csv",
        "gtscale predict run --out linked.csv",
        "gtscale predict run data.nodes.path=moved.csv --out moved.csv",
        "gtscale predict run data.nodes.path=moved.csv --out nodes.csv",
        "gtscale predict run parallel.assignment=moved.csv --out moved.csv",
        "gtscale predict run data.edges.path=parts --out parts/new.csv",
        "gtscale report run --out nodes.csv",
        "agp plan job.yaml --plot plan.svg",
        "agp profile job.yaml --out job.yaml",
        "agp profile job.yaml --out edges.csv",
    ):
        assert "which is an input" in refuse(line)
    assert {path: path.read_bytes() for path in (*Path().glob("*.*"), *Path("parts").iterdir())} == before


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_leaves_the_earlier_output_and_nothing_else(trained, fill, succeed, refuse, tmp_path):
    outputs = {"out/a.html": "gtscale report run --out", "out/a.svg": f"{PLAN} --plot"}
    outputs |= {f"out/a.{kind}": "gtscale predict run --embeddings --out" for kind in ("csv", "parquet", "xlsx")}
    for name in outputs:
        Path(name).write_text("earlier")
    fill()
    for name, line in outputs.items():
        assert "No space left" in refuse(f"{line} {name}")
    gc.collect()  # A file that was left open would print a traceback now.
    left = {str(path): path.read_text() for path in Path("out").iterdir() if path.name != "ballast"}
    assert left == dict.fromkeys(outputs, "earlier")

    Path("run/trace").symlink_to(tmp_path / "out")
    assert "rank-0.json could not be written" in succeed(f"{TRAIN} train.epochs=5 train.trace=true")
    assert len(list(Path("out").iterdir())) == len(outputs) + 1


def test_save_pyg_notices_a_disk_that_fills_in_an_arrays_last_page(fill, tmp_path):
    edges = torch.from_numpy(np.arange(510).reshape(2, -1))  # With its header, it is a little over a page.
    fill()
    with pytest.raises(OSError, match="No space left") as raised:
        save_pyg(Data(edge_index=edges, num_nodes=510), tmp_path / "out/graph")
    assert "save_array" in [entry.name for entry in raised.traceback]
    assert not list((tmp_path / "out/graph").iterdir())


def test_a_job_notices_that_its_folder_was_given_to_another(runs):
    with ExitStack() as others:

        def replace_the_folder(_, epoch):
            if epoch == 4:
                shutil.rmtree("run")
                others.enter_context(closing(RunFolder(Path("run"), print)))

        runs.before_step(replace_the_folder)
        with pytest.raises(UserError, match="run was removed or taken over by another job"):
            runs.train()
    assert [path.name for path in Path("run").iterdir()] == [".lock"]


def test_a_job_saves_when_its_terminal_is_closed(tmp_path):
    rig = Rig(tmp_path, "parallel.strategy=single", "parallel.cluster=a100-nvlink", "train.checkpoint_every=99999")
    master, slave = os.openpty()
    terminal = os.ttyname(slave)
    words = "-m", "gtscale", "train", *rig.arguments, "train.epochs=99999"
    with forked(*words, cwd=tmp_path, out=terminal, err=tmp_path / "log") as (process,):
        while len(rig.losses()) < 3:
            os.read(master, 1 << 16)
        os.close(master), os.close(slave)
        os.kill(process.pid, signal.SIGHUP)
        assert exit_code(process) == 128 + signal.SIGHUP, rig.log
    assert rig.epochs_lost() == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_standard_output_on_a_full_disk(tmp_path):
    rig = Rig(tmp_path, "parallel.strategy=single", "parallel.cluster=a100-nvlink", "train.epochs=3")
    for name, status in {"train": 0, "prepare": 2}.items():
        with forked(
            "-m", "gtscale", name, *rig.arguments, cwd=tmp_path, out="/dev/full", err=tmp_path / "log"
        ) as ranks:
            assert exit_code(ranks[0]) == status, rig.log
    assert (len(rig.losses()), rig.epochs_lost()) == (3, 0)
    assert rig.log.count("warning: standard output failed (No space left on device)") == 1
    assert rig.log.endswith("error: Cannot write the output: No space left on device. Make room.\n")
