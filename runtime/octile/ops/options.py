"""`Options` as an operator's plain arguments, and back."""

import functools
from typing import Any

from octile.options import Options, check_options

OPTIONS = (
    "str? kernel, str? schedule, int? splits, str? raster, int? swizzle, int? sm_limit, "
    "bool? pdl, bool constant_b, bool batch_invariant"
)
LAYER_OPTIONS = f"{OPTIONS}, str? down_kernel, int? down_splits"
OPTION_COUNT, LAYER_OPTION_COUNT = (len(each.split(",")) for each in (OPTIONS, LAYER_OPTIONS))
_DEFAULT_OPTIONS = Options()

options_from = functools.lru_cache(maxsize=256)(Options)


def flat_options(options: Options | None, of_layer: bool = False) -> tuple[Any, ...]:
    check_options(options, of_layer=of_layer)
    chosen = _DEFAULT_OPTIONS if options is None else options
    return (
        *(chosen.kernel, chosen.schedule, chosen.splits, chosen.raster, chosen.swizzle),
        *(chosen.sm_limit, chosen.pdl, chosen.constant_b, chosen.batch_invariant),
        *((chosen.down_kernel, chosen.down_splits) if of_layer else ()),
    )
