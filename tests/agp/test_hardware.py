"""Presets, data sheets and imported logs, through the commands that users type."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gtscale.agp.cluster.presets import PRESETS, load_cluster
from gtscale.agp.cluster.schema import FORMAT_VERSION, read_profile, write_profile
from gtscale.agp.output.explanations import link_notes
from gtscale.agp.plan import Plan
from gtscale.config import ParallelConfig
from gtscale.runtime.collectives import Collectives, connect
from gtscale.runtime.job import Job
from gtscale.train import planning
from tests.agp.conftest import cluster_with, small_workload
from tests.agp.test_import import nccl_log
from tests.conftest import ROOT
from tests.ranks import run_ranks

EXAMPLE = ROOT / "examples/data-sheet.yaml"
SHEET = EXAMPLE.read_text()
JOB = ["--nodes=1M", "--edges=50M"]
OUT = Path("cluster.json")
MIB = 2**20
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plan(agp):
    def run(cluster, *words):
        status, out, errors = agp("plan", *JOB, f"--cluster={cluster}", "--json", *words)
        assert status == 0, errors
        return json.loads(out)

    return run


@pytest.fixture
def imported(agp):
    """Import a made-up log into cluster.json, and return the exit status and the messages."""

    def run(*flags, name="test.log", **log):
        Path(name).write_text(nccl_log(**log))
        status, _, errors = agp("import", name, *flags)
        return status, errors

    return run


def sheet(**changes):
    """Write the example's data sheet with these values. None removes a key."""
    values = dict(line.split(": ", 1) for line in SHEET.splitlines()) | changes
    Path("gpu.yaml").write_text("".join(f"{key}: {value}\n" for key, value in values.items() if value is not None))
    return "gpu.yaml"


def row(found, strategy, gpus):
    return next(c for c in found["candidates"] if (c["strategy"], c["gpus"]) == (strategy, gpus))


def test_each_preset_plans_for_its_own_card(plan):
    plans = [plan(name) for name in ("b200-nvlink", "h200-nvlink", "l40s-pcie")]
    assert [found["hardware"]["memory_bytes"] / MIB for found in plans] == [183_359, 143_771, 46_068]
    for strategy, gpus, field in [("single", 1, "step_seconds"), ("gp-a2a", 8, "communication_seconds")]:
        b200, h200, l40s = (row(found, strategy, gpus)[field] for found in plans)
        assert b200 < h200 < l40s


def test_a_chips_name_leads_to_its_preset(agp):
    assert "Did you mean h200-nvlink?" in agp("plan", *JOB, "--cluster=H200")[2]


def test_the_manual_shows_the_example_and_every_preset():
    page = (ROOT / "docs/hardware.md").read_text()
    assert SHEET in page
    for name, preset in PRESETS.items():
        ratings = preset.compute.data_sheet
        figures = preset.hardware.memory_bytes / MIB, ratings.memory_bytes_per_second / 1e9
        figures += ratings.fp32_flops / 1e12, ratings.bf16_flops / 1e12
        assert f"| `{name}` | {' | '.join(f'{figure:,g}' for figure in figures)} |" in page


def test_every_time_from_a_data_sheet_is_estimated(plan):
    found = plan(EXAMPLE, "--max-gpus=8")
    assert {c["gpus"] for c in found["candidates"]} == {1, 2, 4, 8}
    parts = "step", "sparse", "dense", "communication"
    assert {c["basis"][part] for c in found["candidates"] for part in parts if c[f"{part}_seconds"]} == {"estimated"}
    assert "No link was timed" in found["notes"][0]
    assert (found["hardware"]["name"], found["hardware"]["memory_bytes"]) == ("NVIDIA A40", 46_068 * MIB)


@pytest.mark.parametrize(
    ("change", "gpus", "field", "job"),
    [
        ({"memory_bandwidth": "2TB/s"}, 2, "sparse_seconds", []),
        ({"fp32": "100 TFLOPS"}, 2, "dense_seconds", ["model.hidden=1024"]),
        ({"bf16": "1 PFLOPS"}, 2, "dense_seconds", ["model.hidden=1024", "train.precision=bf16"]),
        ({"link_bandwidth": "900GB/s"}, 2, "beta_seconds_per_node", []),
        ({"network_bandwidth": "400Gb/s"}, 4, "beta_seconds_per_node", []),
        ({"gpus_per_host": 4}, 4, "beta_seconds_per_node", []),
    ],
)
def test_a_better_figure_gives_a_shorter_time(plan, change, gpus, field, job):
    words = ["--max-gpus=4", "parallel.strategy=gp-a2a", *job]
    before, after = (row(plan(name, *words), "gp-a2a", gpus)[field] for name in (EXAMPLE, sheet(**change)))
    assert after < 0.99 * before


@pytest.mark.parametrize(
    "change",
    [
        {"memory": "46,068 MiB"},
        {"memory_bandwidth": "0.696 TB/s"},
        {"fp32": "37,400\xa0gigaFLOPS"},
        {"network_bandwidth": "100 Gbps"},
        {"network_bandwidth": "12.5GB/s"},
        {"version": None},
    ],
    ids=str,
)
def test_a_vendors_spellings_read_alike(change):
    expected = load_cluster(sheet())
    assert load_cluster(sheet(**change)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"memory_bandwith": "1TB/s"}, "line 10: unknown key memory_bandwith. Did you mean memory_bandwidth?"),
        ({"colour": "green"}, "A data sheet has the keys"),
        ({"memory": None}, "memory is missing"),
        ({"link_bandwidth": None}, "link_bandwidth is missing"),
        ({"name": "[a, b]"}, "line 2: name needs one value"),
        ({"fp32": ""}, "fp32 needs one value"),
        ({"memory": 46068}, "memory must be from 1GB to 4TB"),
        ({"memory_bandwidth": 696}, "line 4: memory_bandwidth must be a bandwidth"),
        ({"memory_bandwidth": "4,8 TB/s"}, "must be a bandwidth"),
        ({"memory_bandwidth": "14.5Gbps"}, "must be from 20GB/s"),
        ({"network_bandwidth": "100gb/s"}, "in bytes or 400Gb/s in bits"),
        ({"bf16": "299.4 TFLOPS*"}, "without sparsity"),
        ({"bf16": "1.979 TFLOPS"}, "slower than fp32"),
        ({"gpus_per_host": 0}, "must be from 1"),
        ({"gpus_per_host": 2.5}, "whole number"),
        ({"version": 2, "newer": 1}, "Upgrade gtscale"),
    ],
    ids=str,
)
def test_a_bad_data_sheet_is_refused_with_its_cause(agp, change, message):
    status, _, errors = agp("plan", *JOB, "--cluster", sheet(**change))
    assert status == 2
    assert message in errors and "gpu.yaml" in errors


def test_a_data_sheet_may_leave_out_links_that_it_does_not_have(plan):
    found = plan(sheet(network_bandwidth=None), "--max-gpus=8")
    assert {c["gpus"] for c in found["candidates"]} == {1, 2}
    assert "Add network_bandwidth" in found["notes"][0]
    found = plan(sheet(gpus_per_host=1, link_bandwidth=None), "--max-gpus=2")
    assert "--nnodes 2" in row(found, "gp-halo", 2)["command"]


def test_a_profile_may_be_named_as_yaml(plan):
    write_profile(PRESETS["l40s-pcie"], Path("cluster.yaml"))
    assert plan("cluster.yaml")["hardware"]["name"] == "NVIDIA L40S"


def test_a_data_sheet_serves_as_parallel_cluster_without_torch():
    words = ["-X", "importtime", "-m", "gtscale.agp", "plan", *JOB, f"parallel.cluster={EXAMPLE}"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert "Cluster: NVIDIA A40" in done.stdout
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "yaml" in modules and "torch" not in modules


@pytest.mark.parametrize(
    ("gpu", "flags", "mib"),
    [
        ("NVIDIA A100-PCIE-40GB", [], 40_960),
        ("NVIDIA H100 PCIe", [], 81_559),
        ("NVIDIA H100 NVL", [], 95_830),
        ("NVIDIA H200", ["--compute=a100-nvlink"], 143_771),
        ("NVIDIA L40S", ["--compute=h100-nvlink"], 46_068),
        ("A40", [f"--compute={EXAMPLE}"], 46_068),
        ("NVIDIA GH200 480GB", ["--compute=h200-nvlink", "--memory=97871MiB"], 97_871),
        ("NVIDIA A100-SXM4-80GB", ["--memory=70GiB"], 71_680),
    ],
)
def test_memory_is_the_cards_own(imported, gpu, flags, mib):
    assert imported(*flags, gpu=gpu)[0] == 0
    assert read_profile(OUT).hardware.memory_bytes == mib * MIB


@pytest.mark.parametrize("gpu", ["NVIDIA GH200 480GB", "NVIDIA L40", "NVIDIA H100", "A100-SXM4-80GB MIG 3g.40gb", ""])
def test_unknown_memory_is_taken_to_be_small_until_it_is_given(imported, plan, gpu):
    status, errors = imported("--compute=l40s-pcie", gpu=gpu)
    assert (status, "Add --memory" in errors, read_profile(OUT).hardware.memory_bytes) == (0, True, 16 * 2**30)
    assert "Add --memory" in plan(OUT)["notes"][0]
    assert "Add --memory" not in imported("--append", "--memory=48", gpu=gpu)[1]
    assert "--memory" not in " ".join(plan(OUT)["notes"])


def test_a_memory_in_the_wrong_unit_is_refused(imported):
    status, errors = imported("--memory=46068")
    assert (status, "from 1GB to 4TB" in errors, OUT.exists()) == (2, True, False)


def test_an_old_profile_with_another_cards_memory_is_noted_until_that_is_mended(imported, plan):
    write_profile(PRESETS["l40s-pcie"].with_hardware(memory_bytes=80 * 2**30), OUT)
    assert "add --memory 46068MiB" in plan(OUT)["notes"][0]
    assert "add --memory 46068MiB" in imported("--append", gpu="NVIDIA L40S")[1]
    assert "--memory" not in imported("--append", "--memory=46068MiB", gpu="NVIDIA L40S")[1]
    assert "--memory" not in " ".join(plan(OUT)["notes"])


def test_another_cards_compute_is_noted_and_a_cpus_is_refused(imported):
    assert "compute is that of the NVIDIA H100 80GB HBM3" in imported(gpu="NVIDIA H100 PCIe")[1]
    assert "compute is that of" not in imported(gpu="H100 80GB HBM3")[1]
    write_profile(cluster_with(1e9), Path("cpus.json"))
    assert "profile of CPUs" in imported("--compute=cpus.json")[1]


def test_a_data_sheet_is_never_written_over(imported):
    before = Path(sheet()).read_text()
    for flag in ("--compute=gpu.yaml", "--append"):
        assert imported(flag, "--out=gpu.yaml", gpu="NVIDIA A40")[0] == 2
    assert Path("gpu.yaml").read_text() == before


@pytest.mark.parametrize("gpu", ["NVIDIA A100-SXM4-80GB", "A100-SXM4-40GB"])
def test_logs_across_hosts_leave_one_host_to_the_preset(agp, imported, plan, gpu):
    assert "from the preset a100-nvlink" in imported(gpu=gpu, hosts=2)[1]
    found = plan(OUT)
    one_host, preset = row(found, "gp-a2a", 4), row(plan("a100-nvlink"), "gp-a2a", 4)
    assert one_host["communication_seconds"] == preset["communication_seconds"]
    assert (one_host["basis"]["communication"], preset["basis"]["communication"]) == ("estimated", "interpolated")
    assert row(found, "gp-a2a", 8)["communication_seconds"] > 5 * one_host["communication_seconds"]
    assert "from the preset a100-nvlink" in found["notes"][0]
    assert f"Note: {found['notes'][0]}" in agp("plan", *JOB, "--cluster", OUT)[1]


@pytest.mark.parametrize("gpu", ["NVIDIA A100 80GB PCIe", "NVIDIA L40S"])
def test_a_card_without_nvlink_gets_a_note_until_one_host_is_added(imported, plan, gpu):
    imported(gpu=gpu, hosts=2)
    before = plan(OUT)
    assert "priced from the timings across hosts" in before["notes"][0]
    imported("--append", gpu=gpu, rate=2e10)
    after = plan(OUT)
    assert not any("within a host" in note for note in after["notes"])
    assert row(after, "gp-a2a", 4)["step_seconds"] < row(before, "gp-a2a", 4)["step_seconds"]


def test_only_plans_that_use_an_untimed_link_are_noted(imported):
    imported(hosts=2, gpus=6)

    def notes(ranks, **settings):
        return " ".join(link_notes(read_profile(OUT), [Plan(ranks, ParallelConfig(**settings))]))

    assert notes(1, strategy="single") == notes(12, strategy="gp-ag") == notes(12, strategy="gp-a2a") == ""
    assert "within a host were not timed" in notes(12, strategy="gp-halo")
    assert "span two hosts" in notes(12, strategy="gp-2d", head_groups=4)
    assert "span two hosts" not in notes(12, strategy="gp-2d", head_groups=3)


def test_a_run_on_one_host_notes_that_its_links_were_not_timed(imported, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    workload = small_workload(f"parallel.cluster={OUT}")

    def notes():
        found = run_ranks(2, lambda g: planning.plan_job(workload.config, workload.dataset, Job(connect(g, CPU), CPU)))
        return " ".join(found[0].notes)

    imported(hosts=2)
    assert "links within a host were not timed" in notes()
    imported("--append")
    assert "not timed" not in notes()


@pytest.mark.parametrize(("card", "fits"), [("NVIDIA H200", True), ("NVIDIA L40S", False)])
def test_a_profile_limits_the_memory_of_its_own_card_only(monkeypatch, card, fits):
    write_profile(PRESETS["l40s-pcie"].with_hardware(memory_bytes=10**6), OUT)
    here = PRESETS["h200-nvlink"].with_hardware(name=card, ranks=1, ranks_per_host=1).hardware
    monkeypatch.setattr(planning, "local_hardware", lambda *_: here)  # There may be no GPU here.
    workload = small_workload(f"parallel.cluster={OUT}")
    warnings = planning.plan_job(workload.config, workload.dataset, Job(Collectives(), CPU)).warnings
    assert any("predicted not to fit" in warning for warning in warnings) != fits


def test_appending_to_a_released_profile_keeps_what_was_measured(imported, plan):
    old = json.loads((ROOT / "tests/released/v0.1.0/profile.json").read_text())
    old["hardware"] = {"device": "cuda", "name": "NVIDIA A40", "memory_bytes": 10**10, "ranks_per_host": 2, "ranks": 2}
    OUT.write_text(json.dumps(old))
    before = read_profile(OUT)
    assert imported("--append", gpu="A40", hosts=2, gpus=2)[0] == 0
    after = read_profile(OUT)
    assert (after.compute, after.format_version) == (before.compute, FORMAT_VERSION)
    assert after.sources == [*before.sources, "collectives: nccl-tests logs test.log"]
    assert len(after.curves) == len(before.curves) + 1 and all(curve in after.curves for curve in before.curves)
    assert (after.hardware.memory_bytes, max(c["gpus"] for c in plan(OUT)["candidates"])) == (10**10, 4)


def test_appending_replaces_only_the_logs_range_and_keeps_every_old_file(imported):
    imported(sizes=(1000, 2000, 3000), rate=1e6)
    measured = read_profile(OUT)
    curves = [curve.model_copy(update={"overlap": 0.25}) for curve in measured.curves]
    write_profile(measured.model_copy(update={"curves": curves}), OUT)
    first = OUT.read_bytes()
    errors = imported("--append", sizes=(2000, 4000), rate=2e6)[1]
    assert "Replaced 2 of the 3 timings of all_to_all, 4 ranks on 1 host(s)" in errors
    (curve,) = read_profile(OUT).curves
    assert (curve.bytes, curve.seconds, curve.overlap) == ([1000, 2000, 4000], [1e-3, 1e-3, 2e-3], 0.25)

    second = OUT.read_bytes()
    errors = imported("--append", "--memory=40", gpus=8)[1]
    assert "Replaced" not in errors and "cluster.json.2.bak" in errors
    hardware = read_profile(OUT).hardware
    assert (hardware.ranks_per_host, hardware.memory_bytes) == (8, 40e9)
    assert [Path(f"cluster.json.{number}.bak").read_bytes() for number in (1, 2)] == [first, second]


@pytest.mark.parametrize(
    ("flags", "log", "message"),
    [
        ([], {"gpu": "NVIDIA A100-SXM4-40GB"}, "the profile is of NVIDIA A100-SXM4-80GB"),
        ([], {"hosts": 4, "gpus": 2}, "does not use 4 GPUs on every host"),
        ([], {"gpus": 8}, "timings across hosts use 4"),
        ([], {"sizes": ()}, "no timings"),
        (["--compute=a100-nvlink"], {}, "keeps the profile's compute"),
        (["--out=absent.json"], {}, "absent.json is not one"),
    ],
)
def test_a_refused_append_changes_nothing(imported, flags, log, message):
    imported(hosts=2)
    before = OUT.read_bytes()
    status, errors = imported("--append", *flags, **log)
    assert status == 2 and message in errors
    assert (OUT.read_bytes(), sorted(Path().glob("*json*"))) == (before, [OUT])


def test_the_h100_preset_holds_timings_of_that_card_in_every_precision():
    preset = PRESETS["h100-nvlink"]
    assert preset.compute_sources == [f"compute: measured by `agp profile` on {preset.hardware.name}"]
    assert {sample.precision for sample in preset.compute.operators if sample.flops} == {"fp32", "tf32", "bf16"}
