"""The epilogues: what a GEMM does with a finished tile, whatever the layout of its problem."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Epilogue:
    """What it needs of the problem, and what it writes.

    Attributes:
        name: Its spelling in flags and in the names of instances.
        parts: The rows of b form this many equal parts, and a column of the result needs the same
            row of each. A tile's N counts the columns of all parts.
        part_multiple: The rows of one part must be a multiple of this.
        activates: Whether it applies an activation and casts the result to e4m3 with 1x128 scales,
            straight from registers. It needs whole sums, so K is never split. Any other epilogue
            writes the GEMM's `out`.
        header: The device header that defines `policy`.
        policy: Its C++ type.
    """

    name: str
    parts: int
    part_multiple: int
    activates: bool
    header: str
    policy: str

    @property
    def suffix(self) -> str:
        """Its part of the names of instances."""
        return "" if self == PLAIN else f"_{self.name}"


PLAIN = Epilogue("plain", 1, 1, False, "octile/epilogues/plain.cuh", "epilogues::Plain")

# The library expects the plain one first.
EPILOGUES = {
    each.name: each
    for each in (
        PLAIN,
        Epilogue("gated", 2, 64, True, "octile/epilogues/gated.cuh", "epilogues::Gated"),
    )
}
