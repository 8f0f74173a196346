"""What a kernel family tells the generator: its instances and the sources that hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from octile_gen.catalog.codes import Pair

PROFILES = ("default", "full")


@dataclass(frozen=True)
class Instance(ABC):
    """One point of a family's search space."""

    family: ClassVar[str]

    @property
    @abstractmethod
    def name(self) -> str:
        """A C identifier that starts with the family."""

    @property
    def kernel_signature(self) -> str:
        """Text in its kernels' demangled names that tells them from the others in its file."""
        return ""

    @property
    def only_in_layers(self) -> bool:
        """Whether it gates or gathers, which only an expert layer's first GEMM does."""
        return self.name.endswith(("_gated", "_gather"))

    @property
    def b_format(self) -> str:
        """The only one that it runs."""
        return str(self.manifest().get("format", "fp8"))

    def rejection(self) -> str | None:
        """Why it is not legal, or None."""
        return None

    def manifest(self) -> dict[str, Any]:
        """Its entry in the manifest; families add their own keys."""
        return {"name": self.name, "family": self.family}


@dataclass(frozen=True)
class GemmInstance(Instance):
    """A row of the dispatcher's table, `gemm_instances()`."""

    tile: Pair
    cluster: Pair
    a_dtype: str  # "e4m3" or "e5m2"

    @property
    @abstractmethod
    def granularities(self) -> tuple[Pair, ...]: ...

    @property
    @abstractmethod
    def schedules(self) -> tuple[str, ...]: ...

    @property
    def symbol(self) -> str:
        """Its descriptor's C++ name, in the namespace `octile::<family>`."""
        return self.name

    @property
    def recommended_for_layers(self) -> bool:
        """Whether the expert layer's cost model was fitted to it, and prefers it to others."""
        return False

    @abstractmethod
    def serves_alignment(self, elements: int) -> bool:
        """Whether it runs with outputs, scales and groups that are aligned to `elements`."""

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {
            "tile": self.tile,
            "cluster": self.cluster,
            "granularities": self.granularities,
            "schedules": self.schedules,
            "a_dtype": self.a_dtype,
        }


@dataclass(frozen=True)
class Source:
    """A file to render and compile: a .cu file with nvcc, a .cpp file with the host compiler."""

    filename: str
    template: str  # sees `instances` and the keys of `context`
    instances: Sequence[Instance] = ()
    context: Mapping[str, Any] = field(default_factory=dict)
    nvcc_flags: tuple[str, ...] = ()  # beyond those of build.ninja.j2


@dataclass(frozen=True)
class Axis:
    """A parameter of an instance that users choose with a flag, beside the tile."""

    key: str  # in the manifest
    flag: str
    values: Mapping[str, Any]  # by their spelling on the command line
    help: str


# Values for some keys of the manifest, "tile" among them.
Point = Mapping[str, Any]

Record = TypeVar("Record", bound=Instance)


@dataclass(frozen=True)
class Family(Generic[Record]):
    name: str
    candidates: Callable[[str], Iterable[Record]]  # of a profile, legal or not
    sources: Callable[[Sequence[Record]], Iterable[Source]]  # for any subset, even an empty one
    must_not_spill: bool = True
    # A family that can construct instances beyond its candidates gives these three. What they
    # return may be illegal.
    axes: Sequence[Axis] = ()
    construct: Callable[[Point, Pair], Iterable[Record]] = lambda point, granularity: ()
    from_name: Callable[[str], Record | None] = lambda name: None
