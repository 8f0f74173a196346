"""The candidates that the tuner's `--search` builds."""

import pytest

from octile_gen import search, space
from octile_gen.shapes import ExpertLayer, Shape

BUILD = """
import sys
from pathlib import Path
from octile_gen import search, space
proposed = [space.from_name(name) for name in sys.argv[1:]]
print(*sorted(search.build_candidates(proposed, Path("search"))[1]))
"""


@pytest.mark.parametrize(
    ("shape", "best"),
    [
        (Shape(11 * 128, 12 * 176, 4096), "tuned_128x176_block"),  # a tile for each of 132 SMs
        (Shape(11 * 192, 12 * 112, 4096, (1, 1)), "tuned_192x112_column"),
        (Shape(24, 132 * 64, 4096), "tuned_24x64_swapped"),
    ],
)
def test_the_first_proposal_fills_the_card_evenly(shape, best):
    proposed = search.propose([shape], 132, 1)
    assert proposed and all(each.name.startswith(best) for each in proposed)


def test_proposals_are_legal_new_and_bounded(monkeypatch):
    shapes = [Shape(m, 4000, 2048) for m in (1, 300, 5000)]
    shapes.append(Shape(90, 2048, 1024, layout="offsets", groups=16))
    monkeypatch.setattr(search, "MOST_TILES", 6)
    proposed = search.propose(shapes, 114, 9)
    assert len({each.tile for each in proposed}) == 6
    assert set(search.propose(shapes, 114, 1)) <= set(proposed)
    assert not set(proposed) & set(space.legal())
    assert all(space.from_name(each.name) == each and not each.rejection() for each in proposed)


def test_a_kernel_is_compiled_once_and_left_out_if_it_spills(sandbox):
    good, other, slow = (f"tuned_128x{n}_block_e4m3_c1x1_r1" for n in (176, 144, 208))
    sandbox.before_compiling(
        'case $source in *128x208*) echo "ptxas info : Function properties for '
        f'{space.from_name(slow).kernel_signature.replace(" ", "")}";'
        'echo "8 bytes stack frame, 12 bytes spill stores, 12 bytes spill loads"; esac'
    )
    result = sandbox.python("-c", BUILD, good, slow)
    assert result.stdout.split() == [good] and f"Skipping: {slow} spills" in result.stderr
    assert slow not in (sandbox.checkout / "search/manifest.json").read_text()
    sandbox.take_outputs()
    sandbox.python("-c", BUILD, other)
    sandbox.python("-c", BUILD, good, other)
    kernels = [output for output in sandbox.take_outputs() if output.endswith(".cu.o")]
    assert len(kernels) == 1 and "128x144" in kernels[0]


def test_a_layer_gets_plain_tiles_for_both_gemms():
    layer = ExpertLayer(1024, 16, 2, 2048, 1408)
    proposed = search.propose([layer], 132, 2)
    assert proposed and proposed == search.propose(layer.gemms(), 132, 2)
    assert not any(each.only_in_layers for each in proposed)
    per_row = search.propose([ExpertLayer(1024, 16, 2, 2048, 1408, (1, 1))], 132, 2)
    assert per_row and all((1, 1) in each.granularities for each in per_row)
