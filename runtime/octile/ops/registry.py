"""Defines the `torch.ops.octile` operators, and turns operands and options into their arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octile.errors import ArgumentTypeError
from octile.formats import CLASSES, PAIR_FORMATS, Quantized, Weight, read
from octile.ops.batching import call_for_each
from octile.options import Options, check_options
from octile.scaled import Scaled

_LIBRARY = torch.library.Library("octile", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

# An operator takes a weight's data and scale, and at the end these two. A plain pair omits them.
WEIGHT_REST = "str? {0}_format=None, Tensor[]? {0}_rest=None"
OPTIONS = (
    "str? kernel, str? schedule, int? splits, str? raster, int? swizzle, int? sm_limit, "
    "bool? pdl, bool constant_b, bool batch_invariant"
)
LAYER_OPTIONS = f"{OPTIONS}, str? down_kernel, int? down_splits"
# It ends an operator's arguments, so that graphs saved without it still load.
CAST_INPUT = "bool? cast_input=None"
# For an operator whose arguments end in the options, which may be left out: see `all_options`.
# `kernel` is called `instance` here, since that name collides with a parameter of Inductor's.
ALL_OPTIONS = (
    "str? instance=None, str? schedule=None, int? splits=None, str? raster=None, "
    "int? swizzle=None, int? sm_limit=None, bool? pdl=None, bool constant_b=False, "
    f"bool batch_invariant=False, str? down_kernel=None, int? down_splits=None, {CAST_INPUT}"
)
OPTION_COUNT, LAYER_OPTION_COUNT = (len(each.split(",")) for each in (OPTIONS, LAYER_OPTIONS))
_DEFAULT_OPTIONS = Options()

options_from = functools.lru_cache(maxsize=256)(Options)


def flat_options(options: Options | None, of_layer: bool = False) -> tuple[Any, ...]:
    """The arguments for `OPTIONS`, or for `LAYER_OPTIONS`."""
    flat = all_options(_DEFAULT_OPTIONS if options is None else options, of_layer)
    return flat[: LAYER_OPTION_COUNT if of_layer else OPTION_COUNT]


def all_options(options: Options | None, of_layer: bool = False) -> tuple[Any, ...]:
    """The arguments for `ALL_OPTIONS`, which `options_from` takes too. None gives none."""
    check_options(options, of_layer=of_layer)
    if options is None:
        return ()
    return (
        *(options.kernel, options.schedule, options.splits, options.raster, options.swizzle),
        *(options.sm_limit, options.pdl, options.constant_b, options.batch_invariant),
        *(options.down_kernel, options.down_splits, options.cast_input),
    )


def last_arguments(options: Options | None, *formats: Any) -> tuple[Any, ...]:
    """The arguments for each `WEIGHT_REST` and for `CAST_INPUT`, unless all have their default."""
    last = (*formats, None if options is None else options.cast_input)
    return last if any(each is not None for each in last) else ()


def flatten(name: str, operand: Weight) -> tuple[Tensor, Tensor, str | None, list[Tensor] | None]:
    """An operand as an operator's arguments: data, scale, its class's name and further tensors.

    The kernel checks the tensors, since Dynamo bans some of those checks in a backward pass.
    """
    if isinstance(operand, Quantized):
        data, scale, *rest = operand.tensors().values()
        return data, scale, type(operand).__name__, rest or None
    if not (isinstance(operand, (tuple, list)) and len(operand) == 2):
        read(name, operand)  # raises
    return operand[0], operand[1], None, None


def unflatten(
    data: Tensor, scale: Tensor, kind: str | None = None, rest: Sequence[Tensor] | None = None
) -> Weight:
    return (data, scale) if kind is None else CLASSES[kind](data, scale, *(rest or ()))


def as_pair(name: str, operand: Weight) -> Scaled:
    """For an argument that an operator takes only as its data and scale."""
    data, scale, kind, _ = flatten(name, operand)
    if kind is not None and type(operand) not in PAIR_FORMATS:
        raise ArgumentTypeError(
            f"{name} is {kind}, but a traced call takes only a pair (data, scale) there; "
            "make this call outside the traced code"
        )
    return Scaled(data, scale)


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> None:
    """Defines an operator. `backward` is its `setup_context` and its gradient, if it has one."""
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    if backward is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        save, run = backward
        torch.library.register_autograd(f"octile::{name}", run, setup_context=save, lib=_LIBRARY)
    torch.library.register_fake(f"octile::{name}", fake, lib=_LIBRARY)
    rule = functools.partial(call_for_each, _operator(name))
    torch.library.register_vmap(f"octile::{name}", rule, lib=_LIBRARY)


def define_differentiable(schema: str, function: Callable[..., Any]) -> None:
    """Defines an operator that just calls `function`, for `torch.export`.

    Export keeps such an operator whole, where it would drop an `autograd.Function`'s backward.
    """
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def define_in_place(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Defines an operator that writes into its first argument."""
    name = schema.partition("(")[0]

    def record_write(keys: Any, out: Any, *arguments: Any) -> Any:
        """Under a mode or a subclass, autograd would miss the kernel's own version bump."""
        torch.autograd.graph.increment_version(out)
        below = keys & torch._C._after_ADInplaceOrView_keyset
        return _operator(name).redispatch(below, out, *arguments)

    define(schema, kernel, fake)
    _LIBRARY.impl(name, record_write, "ADInplaceOrView", with_keyset=True)


def define_out(schema: str, kernel: Callable[..., Any]) -> None:
    """Defines an operator that writes into its first argument and returns nothing."""

    def discard_result(*arguments: Any) -> None:
        kernel(*arguments)

    define_in_place(schema, discard_result, lambda *arguments: None)


def define_both_forms(
    name: str, arguments: str, result: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """Defines `name`, which returns its result, and `name_out`, which writes it into `out`.

    The kernel's first argument is `out`, or None.
    """
    define(f"{name}({arguments}) -> {result}", functools.partial(kernel, None), fake)
    written = result.replace("Tensor", "Tensor(a!)")
    define_out(f"{name}_out({written} out, {arguments}) -> ()", kernel)


def record(name: str, out: Any, *arguments: Any) -> Any:
    """Calls the form of an operator from `define_both_forms` that suits `out`."""
    if out is None:
        return getattr(torch.ops.octile, name)(*arguments)
    getattr(torch.ops.octile, name + "_out")(out, *arguments)
    return out


def _operator(name: str) -> Any:
    return getattr(torch.ops.octile, name).default
