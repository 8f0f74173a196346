import random
from itertools import islice

import pytest

from benchmarks.cost_model import sample as sample_costs
from benchmarks.suites import held_out
from octile_gen.rules.files import Choice


def test_shapes_cover_each_kind_and_leave_the_held_out_ones(monkeypatch):
    drawn = list(islice(sample_costs.shapes(seed=0), 500))
    assert len(set(drawn)) == 500
    assert {shape.layout for shape in drawn} == {"dense", "offsets", "k_grouped"}
    monkeypatch.setattr(held_out, "shapes", lambda: drawn[:10])
    assert list(islice(sample_costs.shapes(seed=0), 490)) == drawn[10:]


def test_the_likeliest_choices_always_enter_and_hopeless_ones_never():
    estimates = {Choice(f"kernel_{i}"): 100.0 + i for i in range(200)} | {Choice("unmodelled"): 0}
    times = sorted(estimates[each] for each in sample_costs.entrants(estimates, random.Random(0)))
    assert times[:30] == list(range(100, 130))
    assert len(times) == 46 and times[-1] <= 170


def test_earlier_samples_are_not_overwritten(tmp_path, capsys):
    path = tmp_path / "h100.samples"
    path.write_text("earlier")
    with pytest.raises(SystemExit):
        sample_costs.main([str(path)])
    assert "name a new file" in capsys.readouterr().err and path.read_text() == "earlier"
