"""The layers' derivatives under `torch.func` and forward-mode AD.

These need a kind of `autograd.Function` that is slower to call and that Dynamo cannot compile, so
plain autograd has its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from octile.errors import UnsupportedError
from octile.ops.tracing import has_derivative


@dataclass(frozen=True)
class Products:
    """A layer's products, none of which records a gradient. Each takes the result's type last.

    Attributes:
        output: Takes x, the weight, its scale and the bias.
        input_gradient: Takes the output's gradient, the weight and its scale.
        weight_gradient: Takes the output's gradient and x. None for a frozen weight.
    """

    output: Callable[..., Tensor]
    input_gradient: Callable[..., Tensor]
    weight_gradient: Callable[..., Tensor] | None = None


def transformed_linear(
    products: Products,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    learned = (x, bias, weight if products.weight_gradient else None)
    # `torch.func.functionalize` has no rule for any Function, so none is used without need.
    if not any(tensor is not None and has_derivative(tensor) for tensor in learned):
        return products.output(x, weight, scale, bias, dtype)
    y: Tensor = _Linear.apply(products, x, weight, scale, bias, dtype)
    return y


def _no_second_derivative() -> UnsupportedError:
    return UnsupportedError(
        "cannot differentiate twice through an Octile layer, whose FP8 products have only first "
        "derivatives; keep this layer a torch.nn.Linear"
    )


class _Linear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(products: Products, *arguments: Any) -> Tensor:
        return products.output(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.products, x, weight, scale, bias, ctx.dtype = inputs
        ctx.save_for_backward(x, weight, scale, bias)
        ctx.save_for_forward(x, weight, scale, bias)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, weight, scale, bias), products = ctx.saved_tensors, ctx.products
        _, needs_x, needs_weight, _, needs_bias, _ = ctx.needs_input_grad
        dx = dweight = dbias = None
        if dy is not None:
            if needs_x:
                dx = _Derivative.apply(products.input_gradient, dy, weight, scale, x.dtype)
            if needs_weight and products.weight_gradient:
                dweight = _Derivative.apply(products.weight_gradient, dy, x, weight.dtype)
            if needs_bias:
                dbias = dy.sum(0, dtype=torch.float32).to(bias.dtype)
        return None, dx, dweight, None, dbias, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        (x, weight, scale, _), products = ctx.saved_tensors, ctx.products
        _, dx, dweight, _, dbias, _ = tangents
        # PyTorch turns forward-mode AD off in here, so an outer one would silently get zeros.
        transforms = [each.key() for each in _functorch.get_interpreter_stack() or ()]
        if transforms.count(_functorch.TransformType.Jvp) > 1:
            raise _no_second_derivative()
        dy: Tensor = x.new_zeros((x.shape[0], weight.shape[0]), dtype=torch.float32)
        if dx is not None:
            dy = dy + _Derivative.apply(products.output, dx, weight, scale, None, dy.dtype)
        if dweight is not None and products.weight_gradient:
            dy = dy + _Derivative.apply(products.output, x, dweight, scale, None, dy.dtype)
        return (dy if dbias is None else dy + dbias).to(ctx.dtype)


class _Derivative(torch.autograd.Function):
    """Refuses to be differentiated. Under a transform, `once_differentiable` would give zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(product: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return product(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is needed later."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise _no_second_derivative()

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise _no_second_derivative()
