"""Refusals of the derivatives that the kernels lack, and for which torch would silently take zeros."""

from collections.abc import Callable
from functools import wraps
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
        raise NotImplementedError(f"gtscale's {name} has no second derivative: leave out create_graph=True")

    return refuse


def first_order(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make the `backward` of an autograd function refuse `create_graph=True`.

    torch's `once_differentiable` does not serve. If the incoming gradient is a constant, as that of a sum is, its
    results pass for constants too, and a second derivative silently lacks their terms.
    """

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(backward)
        def checked(*arguments: Any) -> Any:
            if torch.is_grad_enabled():
                no_second_derivative(name)()
            return backward(*arguments)

        return checked

    return decorate
