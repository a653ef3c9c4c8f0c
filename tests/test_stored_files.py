"""What the commands do with damaged files, with outputs that name their inputs, and on a full disk."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from experiments.support.fault_jobs import JOBS, write_sources
from experiments.support.fault_rig import Rig, small_disk
from gtscale.cli import agp, main
from gtscale.data.store import checksums
from gtscale.errors import UserError
from gtscale.runs.folder import RunFolder
from tests.ranks import exit_code, forked
from tests.released.write_fixtures import FIXTURES

TRAIN = "gtscale train job.yaml"
READERS = TRAIN, "gtscale prepare job.yaml", "gtscale predict run", "gtscale verify job.yaml", "agp plan job.yaml"


def command(line):
    program, *words = line.split()
    done = CliRunner().invoke({"gtscale": main, "agp": agp}[program].app, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sources(tmp_path)
    Path("job.yaml").write_text(JOBS["tables"][0].replace("../", "") + "train: {epochs: 2, device: cpu}\noutput: run")
    command(TRAIN)


def flip(path, place=-1):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def edit(path, old, new):
    assert old in (text := Path(path).read_text())
    Path(path).write_text(text.replace(old, new, 1))


def test_every_command_refuses_a_flipped_bit_in_any_stored_array(trained):
    arrays = list(Path("store").glob("*/*.npy"))
    assert len(arrays) == 9
    for path in arrays:
        flip(path)
        for line in READERS:
            with pytest.raises(UserError, match=f"/{path.name} is damaged"):
                command(line)
        flip(path)


def test_a_changed_manifest_is_not_believed(trained):
    command("gtscale predict run --out before.csv")
    edit(next(Path("store").glob("*/store.json")), '"x"', '"w"')
    with pytest.warns(UserWarning, match="is damaged, so the graph is prepared again"):
        command("gtscale predict run --out after.csv")
    assert Path("after.csv").read_bytes() == Path("before.csv").read_bytes()


@pytest.mark.parametrize("strategy", ["gp-halo", "gp-a2a"])
@pytest.mark.parametrize("name", ["features", "edge_features"])
def test_large_features_are_checked_by_the_ranks_that_read_them(runs, monkeypatch, name, strategy):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 128)
    job = "data.synthetic.edge_features=2", "train.epochs=1", f"parallel.strategy={strategy}"
    runs.train(*job, "output=whole", ranks=2)
    (path,) = Path("store").glob(f"*/{name}.npy")
    assert path.stat().st_size > checksums.SMALL_BLOCKS * 128
    flip(path)
    command("agp plan job.yaml data.synthetic.edge_features=2 --cluster a100-nvlink --max-gpus 1")
    with pytest.raises(UserError, match=f"/{name}.npy is damaged"):
        runs.train(*job, ranks=2)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def test_damaged_weights_are_refused_until_training_restores_them(trained):
    command("gtscale predict run --out before.csv")
    zero_the_end(Path("run/best.safetensors"))
    with pytest.raises(UserError, match=r"best\.safetensors .*checksum.*the command that trained the run"):
        command("gtscale predict run --out after.csv")
    command(TRAIN)
    command("gtscale predict run --out after.csv")
    assert Path("after.csv").read_bytes() == Path("before.csv").read_bytes()


def test_the_first_releases_files_are_compared_with_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    run = Path("runs/synthetic-b40eeea9")
    assert "warning" not in command(f"gtscale report {run}")
    edit(run / "summary.json", '"nodes": 1', '"nodes": 3')
    assert "summary.json was edited or damaged" in command(f"gtscale report {run}")
    zero_the_end(run / "best.safetensors")
    with pytest.raises(UserError, match="differs from the copy in the checkpoint"):
        command(f"gtscale predict {run}")


def test_a_config_that_gives_the_weights_another_meaning_is_refused(trained):
    edit("run/config.yaml", "heads: 2", "heads: 4")
    with pytest.raises(UserError, match=r"model\.heads is 4, not 2.*config\.yaml"):
        command("gtscale predict run")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("metrics.jsonl", '"loss": ', '"loss": 1'),
        ("summary.json", '"nodes": 1', '"nodes": 3'),
        ("config.yaml", "seed: 0", "seed: 1"),
    ],
)
def test_a_changed_number_in_a_runs_text_is_warned_of(trained, name, old, new):
    assert "warning" not in command("gtscale report run")
    edit(f"run/{name}", old, new)
    warning = f"{name} was edited or damaged"
    assert warning in command("gtscale report run")
    assert warning in command("agp plan job.yaml --calibrate run --max-gpus 1")
    assert (warning in command(f"{TRAIN} train.epochs=3")) == (name == "metrics.jsonl")
    assert (warning in command("gtscale report run")) == (name == "metrics.jsonl")  # The others were written anew.


def test_no_output_replaces_an_input(trained):
    shutil.copy("nodes.csv", "moved.csv")
    os.link("edges.csv", "linked.csv")
    Path("alias").symlink_to(".")
    Path("plan.svg").symlink_to("job.yaml")
    Path("parts").mkdir()
    shutil.copy("edges.csv", "parts/0.csv")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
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
        with pytest.raises(UserError, match="which is an input"):
            command(line)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_a_full_disk_leaves_the_earlier_output_and_nothing_else(trained, tmp_path):
    with ExitStack() as stack:
        try:
            fill = stack.enter_context(small_disk(tmp_path / "out"))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("mounting a tmpfs needs root")
        outputs = {"gtscale report run --out": "out/a.html", "agp plan job.yaml --max-gpus 1 --plot": "out/a.svg"}
        outputs |= {"gtscale predict run --out": "out/a.csv", "gtscale predict run --embeddings --out": "out/a.parquet"}
        for name in outputs.values():
            Path(name).write_text("earlier")
        ballast = fill()
        os.truncate(ballast, ballast.stat().st_size - 4096)  # Room for a part of each output.
        for line, name in outputs.items():
            with pytest.raises(UserError, match="No space left"):
                command(f"{line} {name}")
        left = {str(path): path.read_text() for path in Path("out").iterdir() if path.name != "ballast"}
        assert left == dict.fromkeys(outputs.values(), "earlier")

        Path("run/trace").symlink_to(tmp_path / "out")
        with pytest.warns(UserWarning, match=r"rank-0\.json could not be written"):
            command(f"{TRAIN} train.epochs=5 train.trace=true")
        assert len(list(Path("out").iterdir())) == len(outputs) + 1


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
