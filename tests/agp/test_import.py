import json
import re

import pytest

from gtscale.agp.cluster.nccl_tests import import_logs
from gtscale.agp.cluster.schema import read_profile
from gtscale.errors import UserError

NEW = """\
# nccl-tests version 2.17.8 nccl-headers=22902 nccl-library=22902
# Collective test starting: all_gather_perf
# nThread 1 nGpus 1 minBytes 0 maxBytes 4096 step: 2(factor) warmup iters: 5 iters: 20
#  Rank  0 Group  0 Pid 11 on north device  0 [0000:1b:00] NVIDIA A100-SXM4-40GB
#  Rank  1 Group  0 Pid 12 on south device  0 [0000:1b:00] NVIDIA A100-SXM4-40GB
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
           0             0     float    none      -1     0.20    0.00    0.00       0     0.19    0.00    0.00       0
        1024           128     float    none      -1    12.50    0.08    0.04       0    11.00    0.09    0.05     N/A
[north:11] 1 more process has sent help message help-mpi-btl-openib.txt
        4096           512     float    none      -1  1.2e+06    0.00    0.00       0  1.1e+06    0.00    0.00     N/A
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 0.02
"""
OLD = """\
# nThread 1 nGpus 1 minBytes 1024 maxBytes 4096 step: 4(factor) warmup iters: 5 iters: 20 validation: 1
#   Rank  0 Pid   11 on      north device  0 [0x07] A100-SXM4-40GB
#   Rank  1 Pid   12 on      south device  0 [0x07] A100-SXM4-40GB
#       size         count    type   redop     time   algbw   busbw  error     time   algbw   busbw  error
        1024           128   float            12.50    0.08    0.04  0e+00    11.00    0.09    0.05  0e+00
        4096           512   float          1200000    0.00    0.00  0e+00  1100000    0.00    0.00  0e+00
# Out of bounds values : 0 OK
"""


def nccl_log(gpu="NVIDIA A100-SXM4-80GB", hosts=1, gpus=4, test="alltoall_perf", sizes=(2**12, 2**30), rate=1e10):
    """Make up the log of a test in which `rate` bytes move each second."""
    lines = [f"# Collective test starting: {test}"]
    for rank in range(hosts * gpus):
        host, device = divmod(rank, gpus)
        lines.append(f"#  Rank {rank} Group 0 Pid 1 on host{host} device {device} [0x0{device}] {gpu}")
    lines.append("# size count type redop root time algbw busbw #wrong")
    lines += [f"{size} {size // 4} float none -1 {1e6 * size / rate} 1.0 1.0 0" for size in sizes]
    return "\n".join([*lines, "# Avg bus bandwidth : 1.0"])


@pytest.fixture
def log(tmp_path):
    def write(text):
        (tmp_path / "test.log").write_bytes(text.encode())
        return tmp_path / "test.log"

    return write


@pytest.mark.parametrize(
    "text",
    [
        NEW,
        OLD,
        NEW.replace("\n", "\x1b[0m\n\x1b[32m").replace(" ", "\xa0"),
        "\ufeff" + NEW.replace("\n", "\r\n"),
        "".join(f" 0: {line}" for line in NEW.splitlines(keepends=True)),
        "".join(f"[1,0]<stdout>:{line}" for line in OLD.splitlines(keepends=True)),
        "".join(f"[0]{line}" for line in NEW.splitlines(keepends=True)).replace("  -1", "  -1[0]"),
        "".join(f"[12] {line}" for line in OLD.splitlines(keepends=True)).replace("0e+00 ", "0e+00[12] "),
        NEW.replace("  -1", "  -1[1,0]<stdout>:"),
        re.sub(r"(#  Rank  0.*\n)(.*\n)", r"\2\1", NEW),
    ],
)
def test_logs_of_every_age_and_launcher_read_alike(log, text):
    cluster, _ = import_logs([log(text)], "AllGather")
    (curve,) = cluster.curves
    assert (curve.collective, curve.ranks, curve.hosts) == ("all_gather", 2, 2)
    assert (curve.bytes, curve.seconds) == ([1024, 4096], [12.5e-6, 1.2])
    assert (cluster.hardware.memory_bytes, cluster.hardware.ranks_per_host) == (40 * 2**30, 1)
    assert cluster.compute.ratings.fp32_flops == 19.5e12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("source,target\n1,2\n", "not a log of nccl-tests"),
        (OLD, "--collective"),
        (NEW[: NEW.index("1.2e+06") + 3], "line 10: this row is cut short"),
        (NEW[: NEW.index("# Out of")], "cut short before its closing lines"),
        (NEW[: NEW.index("#       size")], "no timings"),
        (
            NEW.replace("[north:11]", "north: Test NCCL failure common.cu:958 'internal error'"),
            "line 9: the test failed",
        ),
        (NEW.replace(": 0 OK", ": 4 FAILED"), "the test failed"),
        (NEW.replace("12.50", "-1.00"), "line 8: a transfer cannot take"),
        (NEW.replace("12.50", "1e-320"), "line 8: a transfer cannot take"),
        (NEW.replace(" 1024 ", f" {'9' * 400} "), "line 8: a transfer cannot have"),
        (NEW.replace("-1    12.50", "-1north:1:1 [0] NCCL INFO Connected\n 12.50"), "line 8: .*NCCL_DEBUG=WARN"),
        (NEW.replace("Rank  1", "Rank  0"), "MPI=1"),
        (NEW.replace("Rank  1", "Rank  2"), "line 2: .* lacks the line of rank 1"),
        (NEW.replace("south device  0 [", "south dev"), "line 5: this line of a rank is cut short"),
        (NEW.replace("#  Rank", "#  "), "`# Rank` lines"),
        (NEW.replace("A100-SXM4-40GB", "L40"), "--compute"),
        (NEW.replace("A100-SXM4-40GB", "H100", 1), "different GPUs"),
        (NEW.replace("all_gather", "sendrecv"), "holds none of"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(log, text, message):
    with pytest.raises(UserError, match=message):
        import_logs([log(text)])


def test_hosts_that_share_a_name_are_told_apart_by_their_devices(log):
    cluster, notes = import_logs([log(nccl_log(hosts=2).replace("host1", "host0"))])
    assert (cluster.curves[0].hosts, cluster.hardware.ranks_per_host) == (2, 4)
    assert "taken to be on 2 hosts" in notes[0]


def one_device_each(text):
    """Show each rank's GPU as an old log does if the launcher hides the others, and their addresses end alike."""
    return re.sub(r"device \d \[0x0\d\]", "device 0 [0x00]", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(NEW.replace("south", "north"), "taken to be on 2 hosts", id="one device twice"),
        pytest.param(one_device_each(nccl_log(hosts=2)), "8 ranks on 2 host(s)", id="hosts with their own names"),
        pytest.param(
            "".join(f"[0]{line}" for line in NEW.splitlines(keepends=True)).replace("  -1", "  -1[0]"),
            "2 ranks on 2 host(s): 2 sizes",
            id="labels within rows",
        ),
    ],
)
def test_the_command_finds_the_hosts_and_the_timings(agp, log, tmp_path, text, expected):
    status, output, errors = agp("import", log(text), "--out", tmp_path / "cluster.json")
    assert (status, expected in output + errors) == (0, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(re.sub(r"(\d) Group 0", r"\1 Group \1", nccl_log()), "4 groups of ranks side by side", id="split"),
        pytest.param(one_device_each(nccl_log()), "one host or several", id="one short address"),
    ],
)
def test_the_command_refuses_ranks_that_it_could_misplace(agp, log, tmp_path, text, message):
    status, _, errors = agp("import", log(text), "--out", tmp_path / "cluster.json")
    assert (status, message in errors, (tmp_path / "cluster.json").exists()) == (2, True, False)


@pytest.fixture
def old_logs(tmp_path):
    (tmp_path / "a.log").write_text(OLD)
    (tmp_path / "b.log").write_text(OLD.replace("12.50", "50.00"))
    return [tmp_path / "a.log", tmp_path / "b.log", "--out", tmp_path / "cluster.json"]


@pytest.mark.parametrize("appends", [False, True])
def test_each_old_log_gets_its_own_name(agp, old_logs, appends):
    if appends:
        agp("import", *old_logs[1:], "--collective=all_gather")
    names = ["--collective=all_gather", "--collective=alltoall"]
    assert agp("import", *old_logs, *names, *["--append"] * appends)[0] == 0
    first_times = {curve.collective: curve.seconds[0] for curve in read_profile(old_logs[-1]).curves}
    assert first_times == {"all_gather": 12.5e-6, "all_to_all": 50e-6}


@pytest.mark.parametrize("repeats", [1, 3])
def test_one_name_for_two_like_logs_says_that_they_are_merged(agp, old_logs, repeats):
    status, _, errors = agp("import", *old_logs, *["--collective=all_gather"] * repeats)
    assert (status, "b.log, line 1: this test is taken for a repeat" in errors) == (0, True)
    assert read_profile(old_logs[-1]).curves[0].seconds[0] == pytest.approx(31.25e-6)


def test_names_that_do_not_pair_with_the_logs_are_refused(agp, old_logs):
    names = ["--collective=all_gather", "--collective=all_reduce", "--collective=alltoall"]
    assert "given 3 times for 2 log(s)" in agp("import", *old_logs, *names)[2]
    old_logs[1].write_text(NEW)
    errors = agp("import", *old_logs, *names[:2])[2]
    assert "this test is all_gather_perf, but its --collective is all_reduce" in errors


@pytest.mark.parametrize("gpu", ["NVIDIA GeForce RTX 4090", f"NVIDIA X {'9' * 400}GB"], ids=["small", "damaged"])
def test_a_card_never_plans_with_the_memory_of_the_one_that_lends_its_compute(agp, log, tmp_path, gpu):
    out = tmp_path / "cluster.json"
    assert agp("import", log(nccl_log(gpu)), "--compute=a100-nvlink", "--out", out)[0] == 0
    plan = json.loads(agp("plan", "--nodes=1M", "--edges=9M", "--cluster", out, "--json")[1])
    assert plan["hardware"]["memory_bytes"] < 24e9
    assert any("--memory" in note for note in plan["notes"])


def test_a_flag_gives_the_compute_of_an_unknown_gpu(agp, log, tmp_path):
    path, out = log(NEW.replace("A100-SXM4-40GB", "A40")), tmp_path / "cluster.json"
    assert agp("import", path, "--out", out, "--compute", "h100-nvlink")[0] == 0
    assert read_profile(out).compute.ratings.fp32_flops == 67e12
    assert agp("import", path, "--out", path)[0] == 2


@pytest.mark.parametrize(("gpu", "is_timed"), [("NVIDIA H100 80GB HBM3", True), ("NVIDIA H100 PCIe", False)])
def test_only_the_presets_own_card_takes_its_timings(log, gpu, is_timed):
    cluster, _ = import_logs([log(nccl_log(gpu))])
    assert bool(cluster.compute.kernels) == is_timed == ("measured" in cluster.compute_sources[0])


def test_the_real_logs_plan_across_hosts_only_with_the_log_that_spans_them(agp, real_data, tmp_path):
    logs = [real_data / "collectives" / name for name in ("h100_1node_8gpu.log", "h100_10node_80gpu.log")]
    plans = []
    for given in (logs[:1], logs):
        status, _, errors = agp("import", *given, "--out", tmp_path / "cluster.json")
        assert (status, "left out sendrecv_perf" in errors) == (0, True)
        words = ["data.name=reddit", "--cluster", tmp_path / "cluster.json", "--max-gpus=80", "--json"]
        plans.append(json.loads(agp("plan", *words)[1]))
    assert [max(candidate["gpus"] for candidate in plan["candidates"]) for plan in plans] == [8, 80]
    assert "across hosts" in plans[0]["notes"][0]
    assert "16, 32, 64 ranks were not timed" in plans[1]["notes"][0]
    curves = {(c.collective, c.ranks, c.hosts): c for c in read_profile(tmp_path / "cluster.json").curves}
    assert len(curves) == 8
    assert curves["all_to_all", 80, 10].seconds[0] == pytest.approx(970.33e-6)
