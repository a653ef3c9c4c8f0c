"""A built wheel works without the checkout, and beside it."""

import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.conftest import ROOT
from tests.train.jobs import MODEL, SMALL


def python(*arguments, cwd, path):
    """-S skips the .pth files through which an editable install would be found."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, path), sysconfig.get_path("purelib")])}
    command = [sys.executable, "-S", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_wheel_trains_outside_the_checkout_and_from_its_root(tmp_path):
    # The Makefile's build folder holds the compiled kernels already.
    build = "pip wheel --no-deps --no-build-isolation -q -C build-dir=build/dev"
    subprocess.run([sys.executable, "-m", *build.split(), "-w", tmp_path, ROOT], check=True, timeout=900)
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    elsewhere.mkdir()

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}

    cuda_source = {path for path in files(ROOT / "csrc") if path.parts[0] != "cpu"}
    assert files(site / "gtscale") == files(ROOT / "gtscale") | {"csrc" / path for path in cuda_source}

    where = "import gtscale, _gtscale_cpu; print(gtscale.__file__, _gtscale_cpu.__file__)"
    for cwd, package in [(elsewhere, site), (ROOT, ROOT)]:
        source, native = python("-c", where, cwd=cwd, path=[site]).stdout.split()
        assert source.startswith(str(package)) and native.startswith(str(site))
        job = [*SMALL, *MODEL, "train.epochs=2", f"output={tmp_path / 'runs' / cwd.name}"]
        done = python("-m", "gtscale", "train", ROOT / "configs" / "quickstart.yaml", *job, cwd=cwd, path=[site])
        assert done.returncode == 0, done.stderr
        assert "backend cpu" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "message"),
    [("raise ImportError('absent')", "could not be loaded"), ("INTERFACE = 0", "another gtscale")],
)
def test_missing_or_stale_kernels_are_an_error_not_a_slow_run(tmp_path, module, message):
    (tmp_path / "_gtscale_cpu.py").write_text(module)
    job = [ROOT / "configs" / "quickstart.yaml", *SMALL, *MODEL, "train.epochs=1"]
    done = python("-m", "gtscale", "train", *job, cwd=tmp_path, path=[tmp_path, ROOT])
    assert done.returncode == 2
    assert message in done.stderr and "pip install" in done.stderr


@pytest.mark.slow
def test_the_operators_need_only_torch_numpy_and_scipy(tmp_path):
    script = (
        "import sys, gtscale; assert 'torch' not in sys.modules; gtscale.shard, gtscale.attention, gtscale.nn;"
        "print({'pydantic', 'pyarrow', 'pandas', 'typer', 'ogb', 'pymetis', 'torch_geometric'} & set(sys.modules))"
    )
    assert python("-c", script, cwd=tmp_path, path=[ROOT]).stdout.strip() == "set()"


@pytest.mark.slow
def test_a_rank_that_trains_does_not_load_what_writes_predictions(tmp_path):
    """Every rank of a host would hold them, and the planner's host memory does not count them."""
    script = "import sys, gtscale.api.training; print({'pandas', 'xlsxwriter', 'sklearn'} & set(sys.modules))"
    assert python("-c", script, cwd=tmp_path, path=[ROOT]).stdout.strip() == "set()"
