"""What passes a stated limit or the memory at hand is refused at once, and running out of memory gives advice."""

import errno
import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gtscale import memory_limit
from gtscale.cli import main
from gtscale.cli.out_of_memory import advising_on_memory
from gtscale.config import ModelConfig
from gtscale.errors import UserError, as_user_error, explain_os_errors
from gtscale.models.built_in import build_built_in
from gtscale.models.instantiate import ModelSizes
from gtscale.models.model_size import check_model_size, count_weights
from gtscale.registry.layers import LAYERS
from tests.agp.test_import import nccl_log
from tests.commands import QUICK

TINY = "data.name=synthetic data.synthetic.nodes=50"
ALIASES = "a0: &a0 [x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lay out control groups as the kernel shows them, from this process's list and the files of limits."""

    def lay_out(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{text}\n")
        monkeypatch.setattr(memory_limit, "_OWN_GROUPS", tmp_path / "cgroup/own")
        monkeypatch.setattr(memory_limit, "_GROUPS", tmp_path / "cgroup")

    return lay_out


def capped(folder, kind, size, *words):
    """Run a command in a process whose memory is capped, and return its exit status and its errors."""
    done = subprocess.run(
        [sys.executable, "-m", *words],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: resource.setrlimit(kind, (size, size)),
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    "line",
    ["gtscale train aliases.yaml", "gtscale predict .", "agp plan --nodes=9 --edges=9 --cluster=aliases.yaml"],
    ids=["a config", "a run's config", "a data sheet"],
)
def test_every_kind_of_yaml_has_the_limits(command, tmp_path, line):
    (tmp_path / "aliases.yaml").write_text(ALIASES)
    (tmp_path / "config.yaml").write_text(ALIASES)
    (tmp_path / "best.safetensors").touch()
    status, _, errors = command(line)
    assert (status, "line 10: with its aliases written out, the YAML passes the limit" in errors) == (2, True)


def test_a_first_override_may_be_longer_than_a_file_name(command):
    assert command(f"gtscale prepare data.unlabelled=[{'unknown,' * 40}none] {TINY}").status == 0


@pytest.mark.parametrize("start", [f"gtscale train {TINY} output=", "gtscale predict ", "gtscale report "])
def test_a_name_that_is_too_long_for_a_file_gets_a_message(command, start):
    status, _, errors = command(start + "a" * 300)
    assert (status, "File name too long" in errors) == (2, True)


@pytest.mark.parametrize(
    ("line", "text"),
    [("gtscale prepare data.edges=", "source,target\na,b\n"), ("agp import ", nccl_log())],
    ids=["a table", "a log"],
)
def test_a_name_that_is_not_utf_8_gets_a_message(command, tmp_path, line, text):
    name = os.fsdecode(b"caf\xe9.txt")
    (tmp_path / name).write_text(text)
    status, _, errors = command(line + name)
    assert (status, r"caf\udce9.txt' is not UTF-8 text" in errors) == (2, True)


def test_a_deeply_nested_profile_gets_a_message(command, tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    status, _, errors = command("agp plan --nodes=9 --edges=9 --cluster=deep.json")
    assert (status, "deep.json is cut short or is not JSON" in errors) == (2, True)


@pytest.mark.parametrize(("key", "limit"), [("layers", 4096), ("hidden", 65536), ("heads", 65536)])
def test_a_model_past_a_limit_is_refused_with_it(command, key, limit):
    status, _, errors = command(f"gtscale train {TINY} model.{key}=1e9")
    assert (status, f"model.{key} must be less than or equal to {limit}" in errors) == (2, True)


def test_a_profile_has_the_same_limit(command):
    status, _, errors = command(f"agp profile --hidden={2**64}")
    assert (status, "above the limit of 65,536" in errors) == (2, True)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 10**8}),
        ("0::/", {"memory.max": 10**8}),
        ("4:cpu:/other\n3:memory:/slurm/job\n0::/", {"memory/slurm/job/memory.limit_in_bytes": 10**8}),
        ("3:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 10**8}),
    ],
    ids=["v2", "v2 in a container", "v1", "v1 in a container"],
)
def test_a_graph_past_the_cgroups_memory_is_refused(command, cgroups, own, files):
    cgroups(own, files)
    status, _, errors = command("gtscale prepare data.name=synthetic data.synthetic.nodes=1e7")
    assert (status, "640 MB of memory, but the cgroup of this job or container allows 100 MB" in errors) == (2, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"gtscale train {TINY} model.hidden=2048", "Training 75,6"),
        ("gtscale verify job.yaml model.hidden=8192 --no-pyg", "Holding 1,2"),
        ("agp profile --quick --hidden=4096", "Training 20"),
        (f"gtscale train {TINY} {QUICK} data.synthetic.nodes=4e4 model.hidden=1024", "Holding a step's activations"),
    ],
)
def test_a_model_past_the_cgroups_memory_is_refused(command, cgroups, tmp_path, line, message):
    (tmp_path / "job.yaml").write_text("data: {name: synthetic, synthetic: {nodes: 50}}")
    cgroups("0::/", {"memory.max": 10**9})
    status, _, errors = command(f"{line} train.device=cpu")
    assert (status, message in errors, "allows 1.0 GB" in errors) == (2, True, True), errors


def test_the_ranks_of_a_host_share_its_memory(cgroups, monkeypatch):
    cgroups("0::/", {"memory.max": 10**9})
    check_model_size(ModelConfig(hidden=1024), 32, 8, None, torch.device("cpu"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(UserError, match="leaves each of its ranks 250 MB"):
        check_model_size(ModelConfig(hidden=1024), 32, 8, None, torch.device("cpu"))


def test_a_gpu_must_hold_what_training_adds_and_the_host_only_the_weights(cgroups, monkeypatch):
    cgroups("0::/", {"memory.max": 10**9})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2e9))
    check_model_size(ModelConfig(hidden=2048), 32, 8, None, torch.device("cuda"))
    with pytest.raises(UserError, match=r"the GPU has 2\.0 GB"):
        check_model_size(ModelConfig(hidden=3072), 32, 8, None, torch.device("cuda"))


@pytest.mark.parametrize("conv", LAYERS)
def test_weights_are_counted_as_the_model_has_them(conv):
    options = {"conv": conv, "layers": 5, "hidden": 24, "heads": 4}
    model = build_built_in(ModelConfig(**options), ModelSizes(7, 3, 2, "multiclass"))
    assert count_weights(ModelConfig(**options), 7, 3, 2) == sum(weight.numel() for weight in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        (resource.RLIMIT_AS, ["prepare", "data.name=synthetic", "data.synthetic.nodes=3e8"], "`ulimit -v` allows"),
        (resource.RLIMIT_DATA, ["train", *TINY.split(), "model.hidden=16384"], "`ulimit -d` allows"),
    ],
)
def test_work_past_the_processs_memory_is_refused(tmp_path, kind, words, message):
    status, errors = capped(tmp_path, kind, 4 * 10**9, "gtscale", *words)
    assert (status, errors.count("\n"), f"{message} this process 4.0 GB" in errors) == (2, 1, True), errors


@pytest.mark.slow
def test_a_command_that_runs_out_of_memory_gives_advice(tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(2**33)
    status, errors = capped(tmp_path, resource.RLIMIT_DATA, 10**9, "gtscale.agp", "import", "huge.log")
    cause = "The command ran out of memory; `ulimit -d` allows this process 1.0 GB."
    assert (status, errors) == (2, f"error: {cause} Check that the files are logs, or allow more memory.\n")


def blaming_the_file():
    with as_user_error("The file is damaged", "Copy it again.", Exception):
        np.empty(2**60, np.uint8)


def mapping():
    with explain_os_errors("read", "Check the path.", "the store"):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("name", [found.callback.__name__ for found in main.app.registered_commands])
@pytest.mark.parametrize(
    "exhaust", [lambda: torch.empty(2**60, dtype=torch.uint8), blaming_the_file, mapping, on_a_gpu]
)
def test_every_kind_of_failed_allocation_gives_advice(name, exhaust):
    with pytest.raises(UserError, match=r"ran out of memory.*, or .* memory\.$"), advising_on_memory(name):
        exhaust()


def test_other_errors_and_better_advice_are_left_alone():
    with pytest.raises(RuntimeError, match="shapes"), advising_on_memory("train"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    with pytest.raises(UserError, match=r"^Use 4 ranks\.$"), advising_on_memory("train"):
        try:
            raise MemoryError
        except MemoryError as error:
            raise UserError("Use 4 ranks.") from error
