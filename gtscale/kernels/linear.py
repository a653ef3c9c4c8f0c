"""Several linear maps of the same rows as one matrix product.

In fp32 on a CPU the products are those of csrc/cpu/products.h. Elsewhere they are torch's.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from gtscale.kernels.cpu import CpuBackend
from gtscale.kernels.derivatives import first_order
from gtscale.kernels.dispatch import backend_for
from gtscale.kernels.layout import dense_rows


def joint_linear(x: Tensor, weight: Tensor, bias: Tensor | None, widths: Sequence[int]) -> Sequence[Tensor]:
    """Compute `x @ weight.T + bias` in the type of `x`, and return it in pieces of `widths` columns.

    The bias may end with any piece, and the later ones then have none. The backward pass reads the pieces'
    gradients where they lie, where that of `split` would first copy them together.
    """
    if x.shape[1:] != weight.shape[1:]:
        raise ValueError(f"a layer with {weight.shape[1]} input channels was given rows of shape {list(x.shape[1:])}")
    if torch.compiler.is_compiling():
        return _with_torch(x, weight, bias, widths)
    return _JointLinear.apply(x, weight, bias, widths)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T` in the type of `x`."""
    if x.dim() != 2:
        return linear(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))
    return joint_linear(x, weight, None, [len(weight)])[0]


class _JointLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, widths: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight)
        ctx.biased_columns = 0 if bias is None else len(bias)
        if (native := _native_for(x, weight)) is None:
            return _with_torch(x, weight, bias, widths)
        outputs = tuple(x.new_empty(len(x), width) for width in widths)
        native.product([dense_rows(x)], weight.T.contiguous(), _padded(bias, weight), outputs)
        return outputs

    @staticmethod
    @first_order("fused linear map")
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        if (native := _native_for(x, weight)) is None:
            d_weight, d_bias = _backward_with_torch(grads, x, weight, ctx.biased_columns, d_x)
        else:
            pieces = [dense_rows(grad) for grad in grads]
            d_weight, d_bias = native.weight_gradient(pieces, dense_rows(x))
            if d_x is not None:
                native.product(pieces, weight.contiguous(), None, [d_x])
        return d_x, d_weight, d_bias[: ctx.biased_columns] if ctx.biased_columns else None, None


def _native_for(x: Tensor, weight: Tensor) -> CpuBackend | None:
    if any((each.device.type, each.dtype) != ("cpu", torch.float32) for each in (x, weight)) or not x.numel():
        return None
    backend = backend_for(x.device, x.dtype)
    return cast(CpuBackend, backend) if backend.name == CpuBackend.name else None


def _padded(bias: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if bias is None else functional.pad(bias, (0, len(weight) - len(bias)))


def _with_torch(x: Tensor, weight: Tensor, bias: Tensor | None, widths: Sequence[int]) -> tuple[Tensor, ...]:
    bias = None if bias is None else _padded(bias.to(x.dtype), weight)
    with torch.autocast(x.device.type, enabled=False):
        return functional.linear(x, weight.to(x.dtype), bias).split(list(widths), 1)


def _backward_with_torch(
    grads: Sequence[Tensor], x: Tensor, weight: Tensor, biased_columns: int, d_x: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Fill `d_x` if it is given, and return the gradients of the weight and the bias."""
    rounded = weight.to(x.dtype)
    d_weight, d_bias, start = torch.empty_like(rounded), weight.new_empty(biased_columns), 0
    for grad in grads:
        piece = slice(start, start + grad.shape[1])
        torch.mm(grad.T, x, out=d_weight[piece])
        if start < biased_columns:
            torch.sum(grad, 0, dtype=d_bias.dtype, out=d_bias[piece])
        if d_x is not None:
            d_x.addmm_(grad, rounded[piece], beta=1 if start else 0)
        start = piece.stop
    return d_weight, d_bias
