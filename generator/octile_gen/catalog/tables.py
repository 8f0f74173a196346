"""The sources that give the catalog's records, and a build's instances, to C++."""

from collections.abc import Sequence

from octile_gen.catalog import codes
from octile_gen.catalog.activations import ACTIVATIONS
from octile_gen.catalog.epilogues import EPILOGUES
from octile_gen.catalog.families.base import GemmInstance, Instance, LayerInstance, Source
from octile_gen.catalog.formats import FORMATS


def tables(instances: Sequence[Instance]) -> list[Source]:
    context = {
        "codes": codes,
        "formats": list(FORMATS.values()),
        "epilogues": list(EPILOGUES.values()),
        "activations": list(ACTIVATIONS.values()),
        "gemms": [each for each in instances if isinstance(each, GemmInstance)],
        "layers": [each for each in instances if isinstance(each, LayerInstance)],
    }
    return [
        Source("catalog/tables.hpp", "tables.hpp.j2", context=context),
        Source("catalog/decoders.cuh", "decoders.cuh.j2", context=context),
        Source("catalog.cpp", "catalog.cpp.j2", instances),
        Source("instances.cpp", "instances.cpp.j2", context=context),
    ]
