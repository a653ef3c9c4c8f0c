"""The times of kernels and operators, between and beyond made-up samples."""

import numpy as np
import pytest

from gtscale.agp.cluster.earlier_profiles import current_compute
from gtscale.agp.cluster.schema import Compute, KernelSample, KernelShape, OperatorSample, read_profile
from gtscale.agp.cost.dense import DenseRates
from gtscale.agp.cost.edge_sample import DISTANCES, UNIFORM
from gtscale.agp.cost.sparse import LATENCY_BYTES, MISS_FACTOR, SparseRates
from gtscale.agp.provenance import Provenance
from tests.released.test_released import FIXTURES

SHAPE = KernelShape("attention", "fp32", False, heads=8, dim=16)
BETWEEN, ESTIMATED = Provenance.INTERPOLATED, Provenance.ESTIMATED


def operator(name, moved, flops, seconds, precision="fp32"):
    return OperatorSample(operator=name, precision=precision, bytes=moved, flops=flops, seconds=seconds)


OPERATORS = [
    operator("add", 2**20, 0, 2**20),
    operator("add", 2**24, 0, 3 * 2**24),
    operator("gelu", 2**24, 0, 5 * 2**24),
    operator("mm", 1e6, 1e7, 2e7),
    operator("mm", 1e6, 1e8, 11e7),
]


def kernel(nodes, per_edge, **changes):
    return KernelSample(shape=SHAPE._replace(**changes), nodes=nodes, per_edge=per_edge, per_row=1e-12)


def per_edge(samples, nodes, reuse=UNIFORM, lanes=16, on_gpu=False, **changes):
    rates = SparseRates(Compute(kernels=samples, operators=OPERATORS, lanes=lanes), on_gpu)
    count = np.array([float(nodes)])
    seconds, provenance = rates.seconds(SHAPE._replace(**changes), count, count, np.array([1e9]), reuse)
    return seconds[0] / 1e9, provenance


def test_a_random_graph_takes_what_the_samples_took_and_a_local_one_less():
    sweep = [kernel(1024, 1), kernel(16384, 1.5), kernel(262144, 4)]
    for sample in sweep:
        for on_gpu in (False, True):
            assert per_edge(sweep, sample.nodes, on_gpu=on_gpu) == (pytest.approx(sample.per_edge), BETWEEN)
    assert per_edge(sweep, 262144, 1.0 * (DISTANCES < 1000))[0] == pytest.approx(1)
    assert per_edge(sweep, 300000)[1] == per_edge(sweep, 1024, precision="bf16")[1] == ESTIMATED


@pytest.mark.parametrize(("missing", "on_cpu", "on_gpu"), [(0.2, 1.6, 1), (0.5, 2.5, 2), (1, 4, 4)])
def test_on_a_gpu_the_reads_that_hit_the_cache_overlap_with_those_that_miss(missing, on_cpu, on_gpu):
    sweep, reuse = [kernel(1024, 1), kernel(2**15, 1), kernel(2**25, 4)], np.full(len(DISTANCES), missing)
    assert per_edge(sweep, 2**30, reuse)[0] == pytest.approx(on_cpu, rel=1e-3)
    assert per_edge(sweep, 2**30, reuse, on_gpu=True)[0] == pytest.approx(on_gpu, rel=1e-3)


@pytest.mark.parametrize(
    ("heads", "lanes", "seconds"),
    [(6, 16, 14 + 11), (7, 16, 14 + 11 + 10), (12, 16, 30 + 14), (19, 8, 2 * 30 + 11 + 10), (6, None, 22)],
)
def test_a_cpu_takes_a_pass_for_each_group_of_heads_and_a_gpu_one_for_all(heads, lanes, seconds):
    samples = [kernel(16, time, heads=count) for count, time in ((1, 10), (2, 11), (4, 14), (8, 30))]
    assert per_edge(samples, 16, lanes=lanes, heads=heads)[0] == pytest.approx(seconds)


@pytest.mark.parametrize(("dim", "seconds"), [(16, 1), (48, 5), (128, 12), (12, 4), (20, 7), (40, 10)])
def test_a_width_is_priced_by_those_that_take_the_same_path(dim, seconds):
    timed = (16, 1), (32, 4), (64, 6), (8, 4), (24, 7), (72, 16)
    assert per_edge([kernel(16, time, dim=width) for width, time in timed], 16, dim=dim)[0] == pytest.approx(seconds)


def test_a_shape_that_was_timed_only_in_the_cache_pays_the_misses_of_others():
    samples = [kernel(64, 1), kernel(2**17, 1 + 2 * (1028 + LATENCY_BYTES)), kernel(64, 100, heads=4)]
    assert per_edge(samples, 2**18, heads=4)[0] == pytest.approx(100 + 2 * (516 + LATENCY_BYTES))


@pytest.mark.parametrize(("largest_sample", "slowdown"), [(2**13, MISS_FACTOR), (2**17, 1)])
def test_a_miss_is_priced_by_assumption_only_if_no_sample_left_the_cache(largest_sample, slowdown):
    samples = [kernel(2**11, 1), kernel(largest_sample, 1)]
    assert per_edge(samples, 2**30)[0] == pytest.approx(slowdown, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "precision", "moved", "flops", "per_byte", "provenance"),
    [
        ("add", "fp32", 2**22, None, 2, BETWEEN),
        ("add", "fp32", 2**30, None, 3, BETWEEN),
        ("add", "bf16", 2**20, None, 1, ESTIMATED),
        ("erf", "fp32", 2**24, None, 4, ESTIMATED),
        ("mm", "fp32", 1e9, 4e10, 50, BETWEEN),
        ("mm", "fp32", 1e9, 2e11, 220, BETWEEN),
        ("mm", "tf32", 1e9, 1e9, 20, ESTIMATED),
    ],
)
def test_operators_between_and_beyond_their_samples(name, precision, moved, flops, per_byte, provenance):
    rates = DenseRates(Compute(kernels=[kernel(1, 1)], operators=OPERATORS))
    seconds, found = rates.seconds(name, precision, np.array([moved]), flops and np.array([flops]))
    assert (seconds[0] / moved, found) == (pytest.approx(per_byte, rel=1e-4), provenance)


def test_an_earlier_profile_predicts_what_it_timed():
    old = read_profile(FIXTURES / "profile.json").compute
    new, attention = current_compute(old), old.sparse[0]
    for name, seconds in zip(("attention", "attention_backward"), attention.per_edge, strict=True):
        shape = {"kernel": name, "heads": attention.shape.heads, "dim": attention.shape.dim}
        assert per_edge(new.kernels, 16, lanes=None, **shape)[0] == pytest.approx(seconds, rel=0.01)
    block = max(old.dense, key=lambda sample: sample.nodes)
    moved = np.array([8.0 * block.nodes * block.shape.hidden])
    assert DenseRates(new).seconds("add", "fp32", moved).value[0] == pytest.approx(block.stream, rel=0.01)
