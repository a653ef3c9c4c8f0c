"""Refusals of the derivatives that the kernels lack, and for which torch would silently take zeros."""

from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad


def refuse_tangents(*tensors: Tensor) -> None:
    """Raise under forward-mode differentiation, whose tangents a registered operator would drop."""
    if _is_below_jvp() or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(
            "gtscale's operators have no forward-mode derivative (torch.func.jvp, jacfwd or forward_ad): "
            "use backward or torch.autograd.grad"
        )


def _is_below_jvp() -> bool:
    """Tell whether another transform runs inside `torch.func.jvp`, and so hides which tensors have tangents."""
    stack = None if torch.compiler.is_compiling() else _functorch.get_interpreter_stack()
    return any(transform.key() == _functorch.TransformType.Jvp for transform in (stack or [])[:-1])


def no_second_derivative(name: str) -> Callable[..., NoReturn]:
    """Return a backward pass, for the gradient of the operator `name`, that only raises."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(f"gtscale's {name} has no second derivative")

    return refuse


def first_order(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make the results of an autograd function's `backward` raise if they are differentiated.

    torch's `once_differentiable` does not serve. Its results are not tied to the function's inputs, so a second
    derivative can silently lack their terms. The function must save an output, or each input that its gradient reads.
    """

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(backward)
        def checked(ctx: Any, *grads: Tensor | None) -> Any:
            if not torch.is_grad_enabled():
                return backward(ctx, *grads)
            saved = ctx.saved_tensors  # Under `checkpoint` they can be read only once.
            copy = SimpleNamespace(**vars(ctx), saved_tensors=saved, needs_input_grad=ctx.needs_input_grad)
            return _Gradient.apply(name, partial(backward, copy, *grads), *grads, *saved)

        return checked

    return decorate


class _Gradient(torch.autograd.Function):
    """Computes a gradient that depends on `operands`, and has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *operands: Tensor | None) -> Any:
        ctx.refuse = no_second_derivative(name)
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ctx.refuse()
