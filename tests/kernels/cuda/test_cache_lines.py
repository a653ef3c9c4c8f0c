"""Where the rows lie that the kernels gather, counted from the addresses that they are launched with."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gtscale
from gtscale.kernels.cuda import Tuning, cache_lines
from gtscale.kernels.cuda.settings import GpuSize
from gtscale.kernels.cuda.variant import Span
from gtscale.kernels.dispatch import use_backend
from gtscale.kernels.layout import side_by_side
from tests.graphs import TOLERANCE, assert_near, randn, random_edges
from tests.kernels import oracle
from tests.kernels.cuda.cases import CPU
from tests.kernels.cuda.emulator import EmulatedBackend
from tests.ranks import run_ranks

BF16 = torch.bfloat16
TINY_CACHE = GpuSize(132, l2_bytes=256)


@pytest.fixture(autouse=True)
def aligned_as_on_a_gpu(monkeypatch):
    """The host's allocator aligns to 64 bytes, and CUDA's to 512."""
    new_empty = torch.Tensor.new_empty

    def aligned(self, *shape, **options):
        like = new_empty(self, *shape, **options)
        spare = new_empty(like, like.numel() + 512)
        start = -spare.data_ptr() % 512 // like.element_size()
        memory = spare.untyped_storage()[start * like.element_size() :][: like.nbytes]
        return like.set_(memory, 0, like.shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", aligned)


def lines_touched(rows, *stretches):
    """The lines of each row, byte by byte. A stretch is an address, a size and a row stride."""
    return [
        len({(address + row * stride + n) // 128 for address, size, stride in stretches for n in range(size)})
        for row in range(rows)
    ]


def stretch_of(x):
    return x.data_ptr(), x[0].nbytes, x.stride(0) * x.element_size()


class Watched(EmulatedBackend):
    """Keeps what each attention kernel was given to gather: K and V, or Q and the output's gradient."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gathered, driver = [], self.driver(CPU)
        launch = driver.launch

        def watched(kernel, blocks, values):
            name, walk = kernel.__name__.removeprefix("call_"), values[0]
            if name != "merge" and not self._lock.locked():  # A self-check holds the lock.
                pair = (values[1].q, values[2]) if name == "backward_columns" else (values[1].k, values[1].v)
                self.gathered.append((name, [(x.data, walk.heads * 32, x.row_stride) for x in pair]))
            launch(kernel, blocks, values)

        driver.launch = watched

    def lines(self):
        return {(name, count) for name, pair in self.gathered for count in lines_touched(8, *pair)}


def every_kernel(lines):
    return {(name, lines) for name in ("attention", "backward_rows", "backward_columns")}


def check_slices_of_one_product(backend, heads=8, targets=24):
    """Attention on q, k and v as the built-in model hands them over. Returns them."""
    edge_index, width = random_edges(24, targets, 800), heads * 16
    product = torch.empty(0, dtype=BF16).new_empty(24, 4 * width).copy_(randn(24, 4 * width))
    q, k, v, _ = side_by_side(product.requires_grad_(), [(heads, 16)] * 4)
    d_out = product.new_empty(targets, heads, 16).copy_(randn(targets, heads, 16, seed=1))
    with use_backend(backend):
        out = gtscale.attention(q[:targets], k, v, gtscale.Graph.from_edge_index(edge_index, (24, targets)))
        out.backward(d_out)
    exact = product.detach().double().requires_grad_()
    exact_q, exact_k, exact_v, _ = exact.view(24, 4, heads, 16).unbind(1)
    expected = oracle.attention(exact_q[:targets], exact_k, exact_v, edge_index)
    expected.backward(d_out.double())
    assert_near(out, expected, TOLERANCE[BF16])
    assert_near(product.grad, exact.grad, TOLERANCE[BF16])
    return q, k, v, d_out


@pytest.mark.parametrize("targets", [24, 5])
@pytest.mark.parametrize("tuning", [Tuning(), Tuning(pack_rows=1)], ids=["by the rule", "packing if it helps"])
def test_slices_of_one_wide_product_are_read_in_place(tuning, targets):
    backend = Watched(tuning, hardware=TINY_CACHE)
    q, k, v, d_out = map(stretch_of, check_slices_of_one_product(backend, targets=targets))
    assert backend.gathered == [("attention", [k, v]), ("backward_rows", [k, v]), ("backward_columns", [q, d_out])]
    assert backend.lines() == every_kernel(4)


@pytest.mark.parametrize(("pass_heads", "lines", "stride"), [(1, 1, 64), (2, 1, 128), (4, 2, 1024)])
def test_a_pass_gathers_whole_lines_and_copies_only_strips_that_are_not(pass_heads, lines, stride):
    backend = Watched(Tuning(pass_heads=pass_heads))
    check_slices_of_one_product(backend)
    assert backend.lines() == every_kernel(lines)
    assert {pair[0][2] for _, pair in backend.gathered} == {stride}


def test_rows_are_read_in_place_with_a_warning_when_their_copy_does_not_fit(monkeypatch):
    def exhausted(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cache_lines, "pack", exhausted)
    backend = Watched(Tuning(pass_heads=1))
    with pytest.warns(UserWarning, match="no room to pack"):
        check_slices_of_one_product(backend)
    assert backend.lines() == every_kernel(2)


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        pytest.param({"hardware": TINY_CACHE}, 1, id="rows beyond the cache"),
        pytest.param({}, 2, id="rows that the cache holds"),
        pytest.param({"hardware": TINY_CACHE, "tuning": Tuning(pack_rows=0)}, 2, id="turned off"),
    ],
)
def test_under_gp_a2a_with_one_head_a_rank_an_edge_gathers_one_line(options, lines):
    edge_index, tensors = random_edges(24, 24, 800), randn(4, 24, 2, 16, dtype=BF16)
    graph, backend = gtscale.Graph.from_edge_index(edge_index, 24), Watched(**options)
    exact = tensors.double().requires_grad_()
    oracle.attention(*exact[:3], edge_index).backward(exact[3].detach())
    with use_backend(backend):  # So that no rank's launches meet another's self-check.
        gtscale.attention(*tensors[:3, :, :1].contiguous().requires_grad_(), graph).sum().backward()
    backend.gathered.clear()

    def rank_main(group):
        part = gtscale.shard(graph, "gp-a2a", group=group, heads=2)
        own = tensors[:, part.nodes].requires_grad_()
        gtscale.attention(*own[:3], part).backward(own[3].detach())
        assert_near(own.grad, exact.grad[:, part.nodes], TOLERANCE[BF16])

    with use_backend(backend):
        run_ranks(2, rank_main)
    assert backend.lines() == {("attention", 1), ("backward_rows", 1), ("backward_columns", lines)}


@settings(max_examples=60)
@given(
    heads=st.integers(1, 3),
    dims=st.tuples(*[st.sampled_from([1, 2, 7, 8, 16, 20, 64])] * 2),
    before=st.integers(0, 70),
    after=st.integers(0, 70),
)
def test_lines_are_counted_as_they_fall_and_a_copy_needs_the_fewest(heads, dims, before, after):
    rows, width = 128, heads * sum(dims)
    wide = randn(rows, before + width + after, dtype=BF16)
    tensors = side_by_side(wide[:, before : before + width], [(heads, dim) for dim in dims])
    assert cache_lines.lines_in_place(tensors) == sum(lines_touched(rows, *map(stretch_of, tensors))) / rows

    copies, fewest = cache_lines.pack(tensors), cache_lines.lines_when_packed(tensors)
    assert all(map(torch.equal, copies, tensors))
    assert set(lines_touched(rows, *map(stretch_of, copies))) == {fewest}
    assert (fewest - 1) * 128 < 2 * width + 14  # The second tensor may start at the next multiple of 16 bytes.
    assert [Span.of(x) for x in copies] == [Span.of(x.contiguous()) for x in tensors]
