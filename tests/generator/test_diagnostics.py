from dataclasses import dataclass

from support.fake_toolchain import write

from octile_gen.build.diagnostics import slow_kernels
from octile_gen.build.render import Project
from octile_gen.catalog.families.base import Instance, Source

LOG = """\
ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized \
due to function pipeline crossing in the function '_Z4gemmILi256EEvv'
ptxas info    : Function properties for _Z4gemmILi64EEvv
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Function properties for _Z4gemmILi128EEvv
    24 bytes stack frame, 20 bytes spill stores, 28 bytes spill loads
"""


@dataclass(frozen=True)
class Tile(Instance):
    family = "cast"
    rows: int

    @property
    def name(self):
        return f"cast_{self.rows}"

    @property
    def kernel_signature(self):
        return f"gemm< {self.rows} >"


def test_faults_name_their_instances(tmp_path):
    write(tmp_path / "obj/src/cast.cu.o.log", LOG)
    source = Source("cast.cu", "", [Tile(64), Tile(128), Tile(256)])
    assert slow_kernels(Project([source], {}), tmp_path) == [
        "cast_128 spills 20 bytes of registers",
        "cast_256 has its WGMMAs serialized due to function pipeline crossing",
    ]
