"""What a kernel family tells the generator: its instances and the sources that hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from octile_gen.catalog.codes import GRANULARITIES, Pair, spell
from octile_gen.catalog.epilogues import PLAIN, Epilogue
from octile_gen.catalog.formats import FORMATS, FP8, Format

PROFILES = ("default", "full")
UNCAST = "uncast"  # as an instance's a_dtype: bfloat16 or float16, whichever the input is
NUMBER = "([1-9][0-9]{0,3})"  # a regex group for a number in an instance's name


@dataclass(frozen=True)
class Instance(ABC):
    """One point of a family's search space."""

    family: ClassVar[str]
    variant_type: ClassVar[str] = "Variant"  # the C++ type of `symbol`
    takes_uncast: ClassVar[bool] = False  # it multiplies 16-bit input by packed 4-bit weights

    @property
    @abstractmethod
    def name(self) -> str:
        """A C identifier that starts with the family."""

    @property
    def symbol(self) -> str:
        """The C++ name of its kernel's description, in the namespace `octile::<family>`."""
        return self.name

    @property
    def kernel_signature(self) -> str:
        """Text in its kernels' demangled names that tells them from the others in its file."""
        return ""

    def rejection(self) -> str | None:
        """Why it is not legal, or None."""
        return None

    def manifest(self) -> dict[str, Any]:
        """Its entry in the manifest; families add their own keys."""
        uncast = {"takes_uncast": True} if self.takes_uncast else {}
        return {"name": self.name, "family": self.family} | uncast


@dataclass(frozen=True)
class GemmInstance(Instance):
    """A row of the dispatcher's table, `gemm_instances()`."""

    tile: Pair
    cluster: Pair
    a_dtype: str  # what it multiplies: "e4m3", "e5m2" or UNCAST
    format: Format = field(default=FP8, kw_only=True)  # of b
    epilogue: Epilogue = field(default=PLAIN, kw_only=True)
    gathers: bool = field(default=False, kw_only=True)  # it loads the rows of a through a list

    @property
    def only_in_layers(self) -> bool:
        """Whether only an expert layer's first GEMM asks for its epilogue or its loader."""
        return self.epilogue.activates or self.gathers

    @property
    def granularities(self) -> tuple[Pair, ...]:
        return GRANULARITIES

    @property
    def schedules(self) -> tuple[str, ...]:
        return ("data_parallel",)

    @property
    def recommended_for_layers(self) -> bool:
        """Whether the expert layer's cost model was fitted to it, and prefers it to others."""
        return False

    def serves_alignment(self, elements: int) -> bool:
        """Whether it runs with outputs, scales and groups that are aligned to `elements`."""
        return True

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {
            "tile": self.tile,
            "cluster": self.cluster,
            "granularities": self.granularities,
            "schedules": self.schedules,
            "a_dtype": self.a_dtype,
        }


@dataclass(frozen=True)
class LayerInstance(Instance):
    """A row of `layer_instances()`: kernels that run a whole expert layer, with no GEMM."""


@dataclass(frozen=True)
class Source:
    """A file to render. nvcc compiles a .cu file, and the host compiler a .cpp file."""

    filename: str
    template: str  # sees `instances` and the keys of `context`
    instances: Sequence[Instance] = ()
    context: Mapping[str, Any] = field(default_factory=dict)
    nvcc_flags: tuple[str, ...] = ()  # beyond those of build.ninja.j2


@dataclass(frozen=True)
class Axis:
    """A parameter of an instance that users choose with a flag, beside the tile."""

    key: str  # in the manifest; the flag is named after it
    values: Collection[Any]
    help: str

    @property
    def spelled(self) -> dict[str, Any]:
        """Its values, by their spelling on the command line."""
        return {spell(each) if isinstance(each, tuple) else str(each): each for each in self.values}


A_DTYPE_AXIS = Axis("a_dtype", ("e4m3", "e5m2", UNCAST), "the type in which a is multiplied")
CTAS_AXIS = Axis("ctas_per_sm", range(1, 9), "CTAs that share an SM")
WARPS_AXIS = Axis("warps", range(1, 33), "the most warps that share K, in gemv and streaming")
FORMAT_AXIS = Axis("format", FORMATS, "b's elements and scales")

# Values for some keys of the manifest, "tile" among them.
Point = Mapping[str, Any]


def asks_for_uncast(point: Point) -> bool:
    """Whether only the kernels for uncast input can have an instance there."""
    return point.get("a_dtype") == UNCAST or FORMATS[point.get("format", FP8.name)].needs_packing


Record = TypeVar("Record", bound=Instance)


@dataclass(frozen=True)
class Family(Generic[Record]):
    """A kernel, and the instances of it that the generator knows. Any of them may be illegal.

    Attributes:
        candidates: The instances of a profile.
        sources: The files that hold some instances, or none.
        axes: What flags may choose beside the tile.
        construct: The instances at a point, which has a tile and values for some of `axes`.
        from_name: The instance with a name, on a menu or not.
    """

    name: str
    candidates: Callable[[str], Iterable[Record]]
    sources: Callable[[Sequence[Record]], Iterable[Source]]
    must_not_spill: bool = True
    axes: Sequence[Axis] = ()
    construct: Callable[[Point, Pair], Iterable[Record]] = lambda point, granularity: ()
    from_name: Callable[[str], Record | None] = lambda name: None
