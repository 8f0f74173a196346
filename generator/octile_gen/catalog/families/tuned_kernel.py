"""One compiled kernel of the tuned family, and the registers and shared memory that it needs.

octile/gemm/tuned/config.cuh and variant.cuh check these figures against the kernel's own.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from octile_gen.catalog.codes import Pair, spell
from octile_gen.catalog.epilogues import Epilogue
from octile_gen.catalog.formats import Format

MOST_STAGES = 16
_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # of each CTA's shared memory, by the system
_CONTROL_BYTES = 512
_SM_REGISTERS = 65536
_SM_THREADS = 2048
_OTHER_REGISTERS = 24  # the fewest that a math thread needs beside its accumulators and one product
_MOST_REGISTERS = 232  # of a math thread
_LARGEST_SPLIT_TILE = 128 * 128
_MOST_SPLITS = 8
_DECODED_REGISTERS = 32  # hold the decoded b of the running product and of the next
_CAST_BLOCK = 128  # an epilogue that casts its result needs a whole block in each warpgroup


class Memory(NamedTuple):
    """How a CTA's shared memory is divided."""

    stages: int
    staging_bytes: int
    shared_bytes: int  # in all


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Kernel:
    """`form` is "block" or "column" for B's scales per 128 rows or per row, or "swapped".

    A swapped kernel takes either, and gives M the narrow side of WGMMA. "Rows" and "columns" are
    WGMMA's.
    """

    tile: Pair
    form: str
    a_dtype: str
    most_ctas_per_sm: int  # CTAs on an SM, which caps the registers
    epilogue: Epilogue
    gathers: bool
    format: Format

    @property
    def only_in_layers(self) -> bool:
        return self.epilogue.activates or self.gathers

    @property
    def policy_suffix(self) -> str:
        """Ends the names of instances whose policies are not the defaults."""
        return self.epilogue.suffix + "_gather" * self.gathers + self.format.suffix

    @property
    def label(self) -> str:
        """Tells it from every other kernel, in a file's name."""
        shape = f"{spell(self.tile)}_{self.form}_{self.a_dtype}"
        return f"{shape}_r{self.most_ctas_per_sm}{self.policy_suffix}"

    @property
    def rows(self) -> int:
        return self.tile[self.form == "swapped"]

    @property
    def columns(self) -> int:
        """The columns of one product."""
        return self.tile[self.form != "swapped"] // self.epilogue.parts

    @property
    def chunks(self) -> int:
        """Products of 64 rows for each math warpgroup."""
        return self._row_chunks * self.epilogue.parts

    @property
    def warpgroups(self) -> int:
        return self.rows // 64 // self._row_chunks

    @property
    def can_split(self) -> bool:
        return not self.epilogue.activates and self.rows * self.columns <= _LARGEST_SPLIT_TILE

    @property
    def overlaps(self) -> bool:
        """Whether a second product runs while the first is scaled.

        That takes registers, and pays only where scaling lasts longer than a product.
        """
        alone_or_narrow = self.warpgroups == 1 or self.columns < 64
        pays = self.form == "column" or (16 < self.columns <= 96 and alone_or_narrow)
        single = self.chunks == 1 and not self.format.decodes
        return pays and single and self._overlap_registers <= self._most_registers

    @property
    def has_lean(self) -> bool:
        """Whether it is compiled once more, for a model's linear layers alone (tuned/lean/).

        Taller tiles of the column form serve long weight gradients, whose start-up time is
        negligible.
        """
        plain = not (self.only_in_layers or self.format.decodes) and self.a_dtype == "e4m3"
        return plain and (self.form != "column" or (self.rows == 64 and self.columns % 32 == 0))

    @property
    def symbol(self) -> str:
        """The C++ struct of its constants."""
        return f"kernel_{self.label}"

    @property
    def constants(self) -> dict[str, int]:
        math_registers, load_registers = self._registers
        return {
            "kTileM": self.tile[0],
            "kTileN": self.tile[1],
            "kWarpgroups": self.warpgroups,
            "kChunks": self.chunks,
            "kColumns": self.columns,
            "kSwapped": self.form == "swapped",
            "kScalePerColumn": self.form != "block",
            "kE5m2": self.a_dtype == "e5m2",
            "kParts": self.epilogue.parts,
            "kPartMultiple": self.epilogue.part_multiple,
            "kActivates": self.epilogue.activates,
            "kGathers": self.gathers,
            "kOverlaps": self.overlaps,
            "kHasLean": self.has_lean,
            "kCtasPerSm": self.most_ctas_per_sm,
            "kMathRegisters": math_registers,
            "kLoadRegisters": load_registers,
        }

    def memory(self, ctas_per_sm: int, split: bool) -> Memory:
        """As many stages as leave room to stage the whole tile: in float32 under split-K."""
        elements = self.rows * self.columns
        # Each CTA of a split sums whole 16 x 8 blocks, so each but one may get a block too many.
        floats = 4 * (elements + 128 * (_MOST_SPLITS - 1))
        from_registers = self.form == "swapped" or self.epilogue.activates
        least = floats if split else 0 if from_registers else 2 * elements
        fitting = [n for n in range(MOST_STAGES + 1) if self._spare_bytes(ctas_per_sm, n) >= least]
        stages = max(fitting, default=0)
        staging = (
            0 if self.epilogue.activates else min(self._spare_bytes(ctas_per_sm, stages), floats)
        )
        return Memory(stages, staging, self._pipeline_bytes(stages) + staging)

    def rejection(self) -> str | None:
        weights, epilogue = f"{self.format.name} weights", f"the {self.epilogue.name} epilogue"
        if self.format.decodes and self.form != "swapped":
            return f"{weights} are decoded into WGMMA's rows, so they need the swapped form"
        if self.format.decodes and self.chunks > 1:
            return f"a warpgroup decodes 64 rows of {weights}, so the tile's N is at most 192"
        if self.only_in_layers and self.form != "block":
            return f"{'the gathering loader' if self.gathers else epilogue} needs the block form"
        width = _CAST_BLOCK * self.epilogue.parts
        if self.epilogue.activates and self.tile not in ((64, width), (128, width)):
            return f"{epilogue} needs a 64x{width} or 128x{width} tile, to cast whole blocks"
        if self.gathers and self.rows > 128:
            return "the gathering loader takes tiles of up to 128 rows"
        step = 8 if self.form == "swapped" else 16
        rows, columns = ("N", "M") if self.form == "swapped" else ("M", "N")
        if self.rows not in (64, 128, 192, 256):
            return f"the {self.form} form needs a tile whose {rows} is 64, 128, 192 or 256"
        if self.columns not in range(step, 257, step):
            return (
                f"the {self.form} form needs a tile whose {columns} is a multiple of {step}, "
                f"from {step} to 256"
            )
        threads = 128 * self._all_warpgroups
        if threads * self.most_ctas_per_sm > _SM_THREADS:
            return f"{self.most_ctas_per_sm} CTAs of {threads} threads exceed an SM's {_SM_THREADS}"
        # This also keeps the loaders' share at or below the even one, as setmaxnreg requires.
        available = self._most_registers
        if max(self._tile_registers + _OTHER_REGISTERS, self._load_registers + 8) > available:
            return (
                f"a math thread has {available} registers, and the sums and a product take "
                f"{self._tile_registers}, which leaves too few"
            )
        return None

    @property
    def _row_chunks(self) -> int:
        return 2 if self.rows == 256 else 1

    @property
    def _all_warpgroups(self) -> int:
        """The scheduler and the loaders take one, and a gathering loader another."""
        return self.warpgroups + 1 + self.gathers

    @property
    def _tile_registers(self) -> int:
        return (self.chunks + 1) * self.columns // 2 + _DECODED_REGISTERS * self.format.decodes

    @property
    def _even_registers(self) -> int:
        return _SM_REGISTERS // (128 * self._all_warpgroups * self.most_ctas_per_sm) // 8 * 8

    @property
    def _overlap_registers(self) -> int:
        return self._tile_registers + self.columns // 2 + 32

    @property
    def _load_registers(self) -> int:
        return 32 if self._all_warpgroups >= 4 else 40

    @property
    def _most_registers(self) -> int:
        """The registers that a math thread can have, once the loaders have given up theirs."""
        loaders = (1 + self.gathers) * self._load_registers
        spare = self._even_registers * self._all_warpgroups - loaders
        return min(spare // self.warpgroups // 8 * 8, _MOST_REGISTERS)

    @property
    def _registers(self) -> Pair:
        """The registers of a math thread and of a loader, or zeros if an even split is enough."""
        if self._tile_registers + self.overlaps * self.columns // 2 + 48 <= self._even_registers:
            return 0, 0
        return self._most_registers, self._load_registers

    def _pipeline_bytes(self, stages: int) -> int:
        granule = math.gcd(self.columns, 128) if self.form == "block" else 1
        if self.epilogue.parts > 1:
            granule = self.epilogue.part_multiple
        column_scales = self.columns * self.epilogue.parts // granule
        scale_bytes = 4 * (self.rows + 4 + _round_up(column_scales, 4))
        head = _round_up(_CONTROL_BYTES + stages * scale_bytes, 1024)
        return head + stages * (128 * self.tile[0] + self.format.data_bytes(128 * self.tile[1]))

    def _spare_bytes(self, ctas_per_sm: int, stages: int) -> int:
        budget = (_SM_SHARED_BYTES // ctas_per_sm - _RESERVED_BYTES) // 1024 * 1024
        return budget - self._pipeline_bytes(stages)
