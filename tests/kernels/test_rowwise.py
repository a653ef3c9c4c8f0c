"""The row-wise kernels and the products against torch's own functions in fp64."""

import pytest
import torch
from torch.nn import functional

from gtscale.kernels import hashing
from gtscale.kernels.cpu import CpuBackend
from gtscale.kernels.dispatch import use_backend
from gtscale.kernels.linear import joint_linear, linear
from gtscale.kernels.reference import ReferenceBackend
from gtscale.kernels.rowwise import NormProblem, add_norm, bias_gelu
from tests.graphs import TOLERANCE, assert_near, randn
from tests.kernels.conftest import cpu_variants

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
KEY, RATE = torch.tensor(2**61 + 12345), 0.3


def with_gradients(function, inputs, device="cpu"):
    """The outputs, then the gradients of the inputs for output gradients that bf16 holds exactly."""
    leaves = {name: x.detach().to(device).requires_grad_() for name, x in inputs.items()}
    outputs = function(**leaves)
    upstream = [randn(*y.shape, seed=9 + i).bfloat16().to(y) for i, y in enumerate(outputs)]
    grads = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    return dict(enumerate(outputs)) | dict(zip(leaves, grads, strict=True))


def assert_matches_fp64(function, oracle, inputs, device, tolerance):
    found = with_gradients(function, inputs, device)
    for name, exact in with_gradients(oracle, {name: x.double() for name, x in inputs.items()}).items():
        assert_near(found[name], exact, tolerance, name)


def norm_inputs(rows, width, storage, names):
    shapes = dict.fromkeys(("base", "first", "second"), (rows, width))
    return {
        name: randn(*shapes.get(name, (width,)), seed=seed, dtype=storage if name in ("first", "second") else FP32)
        for seed, name in enumerate(names.split())
    }


def fused_norm(ids, result):
    def function(first, base=None, second=None, bias=None, gain=None, shift=None):
        if second is not None:  # As a piece of a wider product.
            second = torch.cat([second, second], 1)[:, second.shape[1] :]
        mask = (None, None, 0.0) if ids is None else (ids.to(first.device), KEY, RATE)
        total, standardized, _, affine = add_norm(
            *NormProblem(base, first, second, bias, gain, shift, *mask, 1e-3, result)
        )
        return total, standardized if gain is None else affine

    return function


def plain_norm(ids):
    def function(first, base=0, second=0, bias=0, gain=None, shift=None):
        branch, width = first + second + bias, first.shape[1]
        if ids is not None:
            branch = branch * hashing.keep(KEY, ids, range(width), RATE) / (1 - RATE)
        return base + branch, functional.layer_norm(base + branch, [width], gain, shift, 1e-3)

    return function


@pytest.mark.parametrize(
    ("rows", "width", "storage", "result", "names", "drops"),
    [
        (150, 128, FP32, FP32, "base first second bias", True),
        (150, 128, BF16, BF16, "base first second bias", True),
        (0, 128, FP32, FP32, "base first bias", True),
        (9, 128, FP32, FP32, "first", False),
        (40, 20, BF16, FP32, "base first bias gain shift", True),
        (1100, 7, FP32, BF16, "first second gain shift", False),
        (5, 300, FP16, FP16, "base first", True),
    ],
    ids=str,
)
def test_add_norm_matches_fp64(backend, rows, width, storage, result, names, drops):
    ids = torch.arange(rows) * (2**31 + 7) if drops else None
    inputs, tolerance = norm_inputs(rows, width, storage, names), max(TOLERANCE[storage], TOLERANCE[result])
    assert_matches_fp64(fused_norm(ids, result), plain_norm(ids), inputs, backend, tolerance)


def test_add_norm_keeps_the_variance_of_rows_far_from_zero(backend):
    x = randn(30, 128) + 1000
    assert_matches_fp64(fused_norm(None, FP32), plain_norm(None), {"first": x}, backend, 2e-4)


@pytest.mark.parametrize("used", [0, 1])
def test_add_norm_takes_the_gradient_of_one_output_alone(backend, used):
    def only(function):
        return lambda **inputs: [function(**inputs)[used]]

    ids, inputs = torch.arange(20), norm_inputs(20, 128, FP32, "base first bias")
    assert_matches_fp64(only(fused_norm(ids, FP32)), only(plain_norm(ids)), inputs, backend, TOLERANCE[FP32])


@pytest.mark.parametrize(
    ("rows", "width", "storage"), [(150, 128, FP32), (0, 128, FP32), (150, 128, BF16), (1100, 7, FP16)], ids=str
)
def test_bias_gelu_matches_fp64(backend, rows, width, storage):
    inputs = {"x": (3 * randn(rows, width)).to(storage), "bias": randn(width, seed=1)}
    function, oracle = lambda x, bias: [bias_gelu(x, bias)], lambda x, bias: [functional.gelu(x + bias)]
    assert_matches_fp64(function, oracle, inputs, backend, 1e-6 if storage == FP32 else TOLERANCE[storage])


def test_the_vectors_and_the_base_may_have_16_bits_too(backend):
    ids, inputs = torch.arange(40), norm_inputs(40, 20, BF16, "base first bias gain shift")
    inputs = {name: x.bfloat16() for name, x in inputs.items()}
    assert_matches_fp64(fused_norm(ids, FP32), plain_norm(ids), inputs, backend, TOLERANCE[BF16])

    function, oracle = lambda x, bias: [bias_gelu(x, bias)], lambda x, bias: [functional.gelu(x + bias)]
    assert_matches_fp64(function, oracle, {"x": inputs["first"], "bias": inputs["bias"]}, backend, TOLERANCE[BF16])


def test_gelu_is_right_far_out_and_keeps_a_nan(backend):
    x = torch.tensor([-1e30, -50, 0, 50, 1e30, torch.nan, 1e-40, -6]).repeat(1, 16)
    found = bias_gelu(x.to(backend), torch.zeros(128, device=backend)).cpu()
    torch.testing.assert_close(found, functional.gelu(x.double()).float(), rtol=1e-6, atol=1e-6, equal_nan=True)


def products(widths, biased):
    def ours(x, weight, bias=None):
        return joint_linear(x, weight, bias, widths)

    def oracle(x, weight, bias=None):
        return (x @ weight.T + (0 if bias is None else functional.pad(bias, (0, sum(widths) - biased)))).split(
            widths, 1
        )

    return ours, oracle


def product_inputs(rows, depth, widths, biased):
    inputs = {"x": randn(rows, depth + 3)[:, 3:], "weight": randn(sum(widths), depth, seed=1)}
    return inputs | ({"bias": randn(biased, seed=2)} if biased else {})


PRODUCTS = [
    (2500, 128, [256, 128, 128], 384),
    (1, 1, [1], 1),
    (0, 8, [8, 4], 8),
    (203, 7, [5, 131, 2, 17], 136),
    (50, 1100, [70], 0),  # It is deeper than a tile sums at once.
    (77, 300, [600], 600),  # The weight is cut into blocks.
    *((37, 19, [width], width) for width in (9, 24, 33, 48, 72, 95)),  # The last panel has every number of vectors.
]


@pytest.mark.parametrize("variant", ["reference", *cpu_variants()])
@pytest.mark.parametrize(("rows", "depth", "widths", "biased"), PRODUCTS, ids=str)
def test_a_joint_product_matches_fp64(variant, rows, depth, widths, biased):
    inputs = product_inputs(rows, depth, widths, biased)
    with use_backend(ReferenceBackend() if variant == "reference" else CpuBackend(variant)):
        assert_matches_fp64(*products(widths, biased), inputs, "cpu", 2e-6)


def test_a_joint_product_in_bf16_has_fp32_weights():
    inputs = product_inputs(300, 32, [16, 8], 16)
    inputs["x"] = inputs["x"].bfloat16()
    assert_matches_fp64(*products([16, 8], 16), inputs, "cpu", TOLERANCE[BF16])


@pytest.mark.parametrize(("shape", "weight_type"), [((8,), FP32), ((2, 3, 8), FP32), ((3, 8), BF16)], ids=str)
def test_a_product_takes_any_leading_axes_and_any_type_of_weight(shape, weight_type):
    x, weight = randn(*shape), randn(5, 8, seed=1, dtype=weight_type)
    assert_near(linear(x, weight), functional.linear(x.double(), weight.double()))


@pytest.mark.parametrize("width", [5, 4000])
def test_a_product_refuses_rows_of_another_width(width):
    with pytest.raises(ValueError, match=rf"8 input channels was given rows of shape \[{width}\]"):
        linear(randn(3, width), randn(5, 8))


def test_results_too_large_for_the_cache_are_the_same():
    """They are written with other instructions."""
    inputs = norm_inputs(70_000, 128, BF16, "base first")
    function = fused_norm(None, BF16)
    for large, small in zip(function(**inputs), function(**{name: x[-99:] for name, x in inputs.items()}), strict=True):
        assert torch.equal(large[-99:], small)


def test_sums_over_rows_do_not_depend_on_the_threads():
    def results(threads):
        torch.set_num_threads(threads)
        norm = with_gradients(fused_norm(None, FP32), norm_inputs(5000, 32, FP32, "first bias gain shift"))
        return [
            *norm.values(),
            *with_gradients(products([32, 8], 32)[0], product_inputs(5000, 32, [32, 8], 32)).values(),
        ]

    before = torch.get_num_threads()
    try:
        assert all(map(torch.equal, results(1), results(3)))
    finally:
        torch.set_num_threads(before)
