"""Checks a newly compiled variant against the reference backend in fp64, on a tiny graph that takes every path."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gtscale.errors import UserError
from gtscale.kernels.backend import (
    AttentionGradients,
    AttentionInputs,
    AttentionOutputs,
    DropoutSpec,
    GeluGradients,
    NormGradients,
    NormInputs,
    NormOutputs,
    SavedNorm,
)
from gtscale.kernels.csr import Csr, compress
from gtscale.kernels.cuda import operations, rowwise
from gtscale.kernels.cuda.compiler import FALLBACK
from gtscale.kernels.cuda.driver import Driver
from gtscale.kernels.cuda.launch import Program
from gtscale.kernels.cuda.settings import Tuning
from gtscale.kernels.cuda.variant import LOAD_BYTES, Span, Variant
from gtscale.kernels.reference import ReferenceBackend

_DEGREES = (0, 1, 2, 45, 3, 9, 20, 0, 5, 26, 4)  # Empty rows, short and ordinary ones, and two hubs.
_TUNING = Tuning(short_degree=5, hub_degree=20)
_COLUMNS = 13
_DENSE_ROWS = 131  # More than one block takes in a backward pass, at the usual widths.
_FP32_TOLERANCE = 1e-4
_CPU = torch.device("cpu")


def check(driver: Driver, variant: Variant, kernels: dict[str, Any]) -> None:
    """Raise unless the variant's kernels agree with the reference. Waits for the device."""
    checks = _Checks(Program(driver, variant, kernels, _TUNING))
    getattr(checks, variant.source)()


def usual_variants(storage: torch.dtype) -> list[Variant]:
    """Return variants that cover every source file and switch at 8 heads of 16, and attention on one head."""
    span = Span(16, LOAD_BYTES // storage.itemsize)
    plain = Variant("attention", storage, key=span, value=span, heads=8)
    everything = replace(plain, feature=Span(8, 4), biased=True, masked=True, dropout=True)
    additive, gatv2 = replace(plain, key=Span(1, 1), additive=True), replace(plain, gatv2=True)
    forward = [plain, replace(plain, heads=1), additive, gatv2, everything]
    return [
        *forward,
        *(replace(each, source="attention_backward", result=storage) for each in forward[:-1]),
        replace(everything, source="attention_backward", attr_gradient=True),
        Variant("sddmm", storage, storage, key=span, heads=8),
        Variant("spmm", storage, storage, storage, value=span, heads=8),
        Variant("spmm", storage, value=span._replace(dim=200)),
        Variant("edge_softmax", storage, heads=8),
        Variant("add_norm", storage, storage, value=Span(128, 4)),
        Variant("add_norm", storage, weight=torch.float32, value=Span(128, 4)),
        Variant("bias_gelu", storage, value=span._replace(dim=128)),
        Variant("dropout", storage, value=span._replace(dim=128)),
    ]


@cache
def _graph() -> Csr:
    generator = torch.Generator().manual_seed(0)
    targets = torch.repeat_interleave(torch.tensor(_DEGREES, device=_CPU))
    targets = targets[torch.randperm(len(targets), generator=generator, device=_CPU)]
    # Skewed, so that the columns have a hub too; the last has no edge.
    draws = torch.rand(len(targets), generator=generator, dtype=torch.float32, device=_CPU)
    return compress((draws**3 * (_COLUMNS - 1)).long(), targets, len(_DEGREES), _COLUMNS)


class _Checks:
    """The checks, one method for each source file. Each builds arguments on the CPU, with NaN in the outputs."""

    def __init__(self, program: Program) -> None:
        self.program, self.variant = program, program.variant
        self.heads, self.storage = program.variant.heads, program.variant.storage
        self.csr, self.reference = _graph(), ReferenceBackend()
        self.generator = torch.Generator().manual_seed(1)

    def attention(self) -> None:
        self._compare(operations.attention, self.reference.attention, self.csr, self._inputs(), self._outputs())

    def attention_backward(self) -> None:
        inputs, exact = self._inputs(), _mapped(self._outputs(), Tensor.double)
        self.reference.attention(self.csr, _mapped(inputs, _exact), exact)
        result, features = self.variant.result, inputs.edge_query
        grads = AttentionGradients(
            self._random(self.storage, *exact.out.shape),
            None if features is None else self._random(torch.float32, *features.shape),
            _blank(self.storage, *inputs.q.shape),
            _blank(result, *inputs.k.shape),
            None if self.variant.gatv2 else _blank(result, *inputs.v.shape),
            None if features is None else _blank(torch.float32, *features.shape),
            _blank(torch.float32, self.csr.num_edges, self.variant.feature.dim) if self.variant.attr_gradient else None,
            _blank(torch.float32, *inputs.q.shape) if self.variant.gatv2 else None,
            None if inputs.bias is None else _blank(torch.float32, *inputs.bias.shape),
        )
        arguments = self.csr, inputs, _mapped(exact, Tensor.float), grads
        self._compare(_both_backward_kernels, self.reference.attention_backward, *arguments)

    def sddmm(self) -> None:
        rows, columns = (self._nodes(count, self.variant.key.dim) for count in (self.csr.num_rows, _COLUMNS))
        out = _blank(self.variant.result, self.csr.num_edges, self.heads)
        self._compare(operations.sddmm, self.reference.sddmm, self.csr, rows, columns, out)

    def spmm(self) -> None:
        dim, weight = self.variant.value.dim, self.variant.weight
        weights = None if weight is None else self._random(weight, self.csr.num_edges, self.heads)
        out = _blank(self.variant.result, self.csr.num_rows, self.heads, dim)
        self._compare(operations.spmm, self.reference.spmm, self.csr, weights, self._nodes(_COLUMNS, dim), out)

    def edge_softmax(self) -> None:
        x, grad = (self._random(self.storage, self.csr.num_edges, self.heads) for _ in range(2))
        for name, given in (("edge_softmax", [x]), ("edge_softmax_backward", [x, grad])):
            self._compare(
                lambda program, csr, *rest, name=name: operations.edge_softmax(program, csr, name, *rest),
                getattr(self.reference, name),
                self.csr,
                *given,
                _blank(self.storage, *x.shape),
            )

    def dropout(self) -> None:
        x = self._random(self.storage, _COLUMNS, self.variant.value.dim)
        out = _blank(self.storage, *x.shape)
        self._compare(operations.dropout, self.reference.dropout, x, _dropout_spec(_COLUMNS), out)

    def add_norm(self) -> None:
        shape, fp32, result = (_DENSE_ROWS, self.variant.value.dim), torch.float32, self.variant.result
        gain, shift = (self._random(fp32, shape[1]) if self.variant.weight else None for _ in range(2))
        base, d_total = (self._random(fp32, *shape) for _ in range(2))
        first, second = (self._random(self.storage, *shape) for _ in range(2))
        spec = _dropout_spec(_DENSE_ROWS)
        inputs = NormInputs(base, first, second, self._random(fp32, shape[1]), spec, gain, shift, 1e-2)
        affine = None if gain is None else _blank(result, *shape)
        outputs = NormOutputs(_blank(fp32, *shape), _blank(result, *shape), _blank(fp32, _DENSE_ROWS), affine)
        self._compare(rowwise.add_norm, self.reference.add_norm, inputs, outputs)

        saved = SavedNorm(self._random(result, *shape), self._random(fp32, _DENSE_ROWS), gain, spec)
        filled = _blank(fp32, *shape), _blank(self.storage, *shape), _blank(fp32, 1 if gain is None else 3, shape[1])
        grads = NormGradients(d_total, self._random(result, *shape), *filled)
        self._compare(rowwise.add_norm_backward, self.reference.add_norm_backward, saved, grads)

    def bias_gelu(self) -> None:
        x, d_out = (self._random(self.storage, _DENSE_ROWS, self.variant.value.dim) for _ in range(2))
        bias = self._random(torch.float32, x.shape[1])
        self._compare(rowwise.bias_gelu, self.reference.bias_gelu, x, bias, _blank(self.storage, *x.shape))
        grads = GeluGradients(d_out, _blank(self.storage, *x.shape), _blank(torch.float32, *bias.shape))
        self._compare(rowwise.bias_gelu_backward, self.reference.bias_gelu_backward, x, bias, grads)

    def _inputs(self) -> AttentionInputs:
        variant, rows, edges = self.variant, self.csr.num_rows, self.csr.num_edges
        features = variant.feature.dim
        q, k = self._nodes(rows, variant.key.dim), self._nodes(_COLUMNS, variant.key.dim)
        scale = (variant.key.dim + features) ** -0.5
        return AttentionInputs(
            q,
            k,
            k if variant.gatv2 else self._nodes(_COLUMNS, variant.value.dim),
            scale,
            0.2 if variant.additive or variant.gatv2 else None,
            self._random(torch.float32, rows, self.heads, features) if features else None,
            self._random(torch.float32, edges, features) if features else None,
            self._random(torch.float32, edges) > -0.7 if variant.masked else None,
            _dropout_spec(edges) if variant.dropout else None,
            scale * self._random(torch.float32, 1, *k.shape[1:]) if variant.gatv2 else None,
            self._random(torch.float32, edges, self.heads) if variant.biased else None,
        )

    def _outputs(self) -> AttentionOutputs:
        shape, features = (self.csr.num_rows, self.heads), self.variant.feature.dim
        return AttentionOutputs(
            _blank(torch.float32, *shape, self.variant.value.dim),
            _blank(torch.float32, *shape, features) if features else None,
            _blank(torch.float32, *shape),
            None if self.storage == torch.float32 else _blank(self.storage, *shape, self.variant.value.dim),
        )

    def _nodes(self, count: int, dim: int) -> Tensor:
        return self._random(self.storage, count, self.heads, dim)

    def _random(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Draw multiples of 1/16. Their sums are exact, so no additive score changes sign by rounding."""
        draws = torch.randn(shape, generator=self.generator, dtype=torch.float32, device=_CPU)
        return (draws.mul(16).round() / 16).to(dtype)

    def _compare(self, operation: Callable[..., None], reference: Callable[..., None], *arguments: Any) -> None:
        """Run both functions, and raise unless they fill their last argument alike."""
        driver = self.program.driver
        actual = [_mapped(x, lambda tensor: tensor.to(driver.device, copy=True)) for x in arguments]
        expected = [x if x is self.csr else _mapped(x, _exact) for x in arguments]
        operation(self.program, *actual)
        reference(*expected)
        for (name, got), wanted in zip(_named(actual[-1]).items(), _named(expected[-1]).values(), strict=True):
            size = float(wanted.nan_to_num(neginf=0).abs().max())
            close = torch.isclose(got.cpu().double(), wanted, torch.finfo(got.dtype).eps, _FP32_TOLERANCE * size)
            if not close.all():
                where = tuple((~close).nonzero()[0].tolist())
                raise UserError(
                    f"A CUDA kernel failed its self-check on {driver.device} ({driver.toolchain}): "
                    f"{name}{list(where)} is {float(got[where]):.6g} where the reference has "
                    f"{float(wanted[where]):.6g}. The kernel is {self.variant}. "
                    f"Report this with the output of `gtscale doctor`, and meanwhile {FALLBACK}."
                )


def _both_backward_kernels(
    program: Program, csr: Csr, inputs: AttentionInputs, outputs: AttentionOutputs, grads: AttentionGradients
) -> None:
    terms = program.driver.scratch(*outputs.lse.shape, 2)
    operations.backward_rows(program, csr, inputs, outputs, grads, terms)
    operations.backward_columns(program, csr.transposed(inputs.reads_edge_ids), inputs, grads, terms)


def _dropout_spec(count: int) -> DropoutSpec:
    key = torch.tensor(0x1234_5678_9ABC_DEF0, device=_CPU)
    return DropoutSpec(0.25, key, torch.arange(count, device=_CPU) * (2**31 + 1), 3)


def _blank(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype, device=_CPU)


def _exact(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return `value` with `change` applied to every tensor in it."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _mapped(getattr(value, f.name), change) for f in fields(value)})
    return change(value) if isinstance(value, Tensor) else value


def _named(result: Any) -> dict[str, Tensor]:
    tensors = {"out": result} if isinstance(result, Tensor) else vars(result)
    return {name: x for name, x in tensors.items() if x is not None}
