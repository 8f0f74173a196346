"""The tuned GEMM family: one warp-specialized kernel over a menu of tiles."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from octile_gen.instance import GRANULARITIES, Family, GemmInstance, Pair, Source, spell

_SM_SHARED_BYTES = 228 * 1024
_SM_REGISTERS = 65536


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Kernel:
    tile: Pair
    form: str
    a_dtype: str = "e4m3"
    chunks: int = 1
    temporaries: int = 1
    unroll: int = 1
    most_resident: int = 1
    dev: int = 0

    @property
    def rows(self) -> int:
        return self.tile[self.form == "swapped"]

    @property
    def columns(self) -> int:
        return self.tile[self.form != "swapped"]

    @property
    def warpgroups(self) -> int:
        return 2 if self.rows == 256 else self.rows // 64

    @property
    def registers(self) -> Pair:
        launch = _SM_REGISTERS // (128 * (self.warpgroups + 1) * self.most_resident) // 8 * 8
        needed = self.rows * self.columns // 128 // self.warpgroups + self.columns // 2 + 56
        if needed <= launch:
            return 0, 0
        load = 32 if self.warpgroups == 3 else 40
        return (launch * (self.warpgroups + 1) - load) // self.warpgroups // 8 * 8, load

    @property
    def scale_bytes(self) -> int:
        granule = math.gcd(self.columns, 128) if self.form == "block" else 1
        return 4 * (self.rows + 4 + _round_up(self.columns // granule, 4))

    @property
    def config(self) -> str:
        values = (
            self.warpgroups, self.rows // 64 // self.warpgroups, self.chunks,
            self.columns // self.chunks, self.form == "swapped", self.form != "block",
            self.a_dtype == "e5m2", self.most_resident, *self.registers, self.temporaries,
            self.unroll, self.dev,
        )  # fmt: skip
        return f"Config<{', '.join(str(value).lower() for value in values)}>"


@dataclass(frozen=True)
class Tuned(GemmInstance):
    family = "tuned"
    kernel: Kernel
    resident: int
    staging: str

    @property
    def name(self) -> str:
        k = self.kernel
        extra = f"_n{k.chunks}t{k.temporaries}u{k.unroll}d{k.dev}".replace("_n1t1u1d0", "")
        return (
            f"tuned_{spell(self.tile)}_{k.form}{extra}_{self.a_dtype}_c{spell(self.cluster)}"
            f"_s{self.stages}_r{self.resident}"
        )

    @property
    def kernel_signature(self) -> str:
        return self.kernel.config

    def _staging_need(self, kind: str) -> int:
        k = self.kernel
        if kind == "split":
            return (k.rows * k.columns // 128 + 7) * 512
        if k.form == "swapped":
            return 0
        span = k.columns * (k.rows // 64 // k.warpgroups)
        return k.warpgroups * 64 * 2 * (span if kind == "tile" else math.gcd(k.columns, 64))

    def _spare_bytes(self, stages: int) -> int:
        budget = (_SM_SHARED_BYTES // self.resident - 1024) // 1024 * 1024
        head = _round_up(512 + stages * self.kernel.scale_bytes, 1024)
        return budget - head - stages * sum(self.tile) * 128

    @cached_property
    def stages(self) -> int:
        need = self._staging_need(self.staging)
        return max((count for count in range(17) if self._spare_bytes(count) >= need), default=0)

    @property
    def staging_bytes(self) -> int:
        return min(self._spare_bytes(self.stages), self._staging_need("split"))

    @property
    def granularities(self) -> tuple[Pair, ...]:
        wanted = {"block": (128,), "column": (1,), "swapped": (1, 128)}[self.kernel.form]
        return tuple(each for each in GRANULARITIES if each[1] in wanted)

    @property
    def schedules(self) -> tuple[str, ...]:
        splits = (
            self.cluster == (1, 1)
            and math.prod(self.tile) <= 128 * 128
            and self.staging_bytes >= self._staging_need("split")
        )
        return ("data_parallel", *(("split_k",) if splits else ()), "stream_k")

    def serves_alignment(self, elements: int) -> bool:
        return elements < 16 or elements % min(self.tile[0], 64) == 0

    def rejection(self) -> str | None:
        return "fewer than 2 stages fit in shared memory" if self.stages < 2 else None


_C1, _C2, _C3 = [(1, 1)], [(1, 1), (1, 2)], [(1, 1), (1, 2), (2, 1)]
_BIG, _MID = [(1, "lean"), (1, "tile")], [(1, "tile"), (1, "split")]
_SMALL = [(1, "split"), (2, "split"), (2, "tile")]
_T = _BIG[1:]
_MENU = [
    *[
        (Kernel((256, 128), "block", unroll=u, dev=d), _C2[1:], _T)
        for u, d in ((1, 1), (1, 2), (2, 1), (8, 0), (4, 4), (4, 8), (1, 9))
    ],
    (Kernel((256, 128), "block", unroll=4), _C2, _BIG),
    (Kernel((128, 256), "block", chunks=2, unroll=2, dev=1), _C3[2:], _T),
    (Kernel((128, 256), "block", chunks=2, unroll=4, dev=4), _C3[2:], _T),
    (Kernel((192, 128), "block"), _C2, _T),
    (Kernel((192, 128), "block", dev=9), _C2[1:], _T),
    (Kernel((192, 128), "block", unroll=2, dev=1), _C2[1:], _T),
    (Kernel((128, 192), "block", unroll=4), _C3, _T),
    (Kernel((128, 192), "block", dev=1), _C3[2:], _T),
    (Kernel((128, 192), "block", dev=9), _C3[2:], _T),
    (Kernel((128, 128), "block", dev=1), _C2, _T),
    (Kernel((64, 64), "block", most_resident=2, dev=1), [(1, 1), (2, 2)], _SMALL),
    (Kernel((128, 128), "column", dev=1), _C2, _T),
    (Kernel((128, 128), "column", unroll=4), _C2, _T),
    (Kernel((128, 128), "column", dev=17, unroll=2), _C2, _T),
    (Kernel((192, 128), "column", unroll=2, dev=1), _C2[1:], _T),
    (Kernel((256, 128), "column", unroll=2, dev=1), _C2[1:], _T),
    (Kernel((128, 144), "block"), _C3[::2], _BIG),
    (Kernel((128, 128), "block"), _C2, _MID),
    (Kernel((128, 96), "block"), _C2, _MID),
    (Kernel((128, 64), "block", most_resident=2), _C2, _SMALL),
    (Kernel((128, 32), "block", most_resident=2), _C2, _SMALL),
    (Kernel((64, 128), "block", most_resident=2), _C1, _SMALL),
    (Kernel((64, 64), "block", most_resident=2), _C2, _SMALL),
    (Kernel((64, 32), "block", most_resident=3), _C1, [*_SMALL, (3, "split")]),
    (Kernel((128, 128), "column"), _C2, _MID),
    (Kernel((64, 64), "column", most_resident=2), _C1, _SMALL),
    *[
        (
            Kernel((tokens, 64), "swapped", most_resident=most),
            _C1,
            [(r, "split") for r in range(1, most + 1)],
        )
        for tokens, most in ((8, 4), (16, 4), (32, 3), (64, 2))
    ],
    (Kernel((16, 128), "swapped", most_resident=2), _C1, _SMALL[:2]),
    (Kernel((32, 128), "swapped", most_resident=2), _C1, _SMALL[:2]),
    (Kernel((16, 64), "swapped", "e5m2", most_resident=4), _C1, [(2, "split")]),
    (Kernel((128, 128), "block", "e5m2"), _C1, _MID),
    (Kernel((128, 128), "column", "e5m2"), _C1, _MID),
]


def _candidates(profile: str) -> Iterable[Tuned]:
    found = {}
    for kernel, clusters, plans in _MENU:
        for cluster in clusters:
            for resident, staging in plans:
                if cluster == (1, 1) or staging != "split":
                    each = Tuned(kernel.tile, cluster, kernel.a_dtype, kernel, resident, staging)
                    found[each.name] = each
    return found.values()


def _sources(chosen: Sequence[Tuned]) -> Iterator[Source]:
    kernels = list(dict.fromkeys(each.kernel for each in chosen))
    for part in range(4):
        instances = [each for each in chosen if each.kernel in kernels[part::4]]
        if instances:
            flags = ("-Xptxas=--register-usage-level=10",)
            yield Source(f"tuned_{part}.cu", "tuned.cu.j2", instances, nvcc_flags=flags)


FAMILY = Family("tuned", _candidates, _sources)
FALLBACKS: tuple[str, ...] = ()
