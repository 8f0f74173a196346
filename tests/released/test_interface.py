"""A program or a script that was written against the release keeps working."""

import json
import pkgutil

import pytest
from support import interface
from support.fake_toolchain import ROOT

from octile_gen.cli import main

VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(old, new):
    """How a call that suits the `old` parameters could fail or change under the `new` ones."""
    by_name = {name: (position, kind, rest) for position, (name, kind, *rest) in enumerate(new)}
    for position, (name, kind, *default) in enumerate(old):
        if kind in VARIADIC:
            if kind not in [each[1] for each in new]:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        else:
            new_position, new_kind, new_default = by_name.pop(name)
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"{name} is now {new_kind}"
            elif kind != "KEYWORD_ONLY" and new_position != position:
                yield f"{name} moved"
            if default and new_default != default:
                yield f"{name} has another default"
    for name, (_, kind, default) in by_name.items():
        if kind not in VARIADIC and not default:
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        (lambda a, b=1, more=None, *, c=2, d=3: 0, 0),
        (lambda a, b=1, c=2: 0, 0),
        (lambda a, *, b=1, c=2: 0, 1),
        (lambda a, c=2, b=1: 0, 1),
        (lambda a, b=5, *, c=2, d: 0, 2),
        (lambda x, b=1, *, c=2: 0, 2),
    ],
)
def test_the_comparison_tells_breaks_from_additions(new, faults):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert len(list(breaks(old, interface.parameters(new)))) == faults


def test_import_paths_and_signatures(released):
    faults = []
    for path, old in json.loads((released / "names.json").read_text()).items():
        try:
            value = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            faults.append(f"{path}: {error}")
        else:
            if old is not None:
                faults += [f"{path}: {each}" for each in breaks(old, interface.parameters(value))]
    assert not faults, "\n".join(faults)


def test_command_line_flags(released):
    old, new = json.loads((released / "flags.json").read_text()), interface.flags()
    assert not old.keys() - new.keys()
    assert not [
        flag for flag in new if new[flag]["required"] and not old.get(flag, {}).get("required")
    ]
    for flag, was in old.items():
        now = new[flag]
        assert (now["takes_value"], now["default"]) == (was["takes_value"], was["default"]), flag
        assert now["repeats"] >= was["repeats"], flag
        assert not now["choices"] or set() < set(was["choices"]) <= set(now["choices"]), flag


def test_instances_keep_their_names_and_manifest_entries(released):
    manifest = json.loads((ROOT / "emitted/manifest.json").read_text())
    assert manifest["format"] == 1 and "version" in manifest
    entries = {each["name"]: each for each in manifest["instances"]}
    # These say what a name means. The other keys hold tuning, such as a count of stages.
    meaning = ("family", "tile", "cluster", "a_dtype", "form", "resident", "kind", "op", "dtype")
    for name, old in json.loads((released / "instances.json").read_text()).items():
        new = entries[name]
        assert old.keys() <= new.keys(), name
        assert all(new[key] == old[key] for key in meaning if key in old), name
        for key in old.keys() & {"granularities", "schedules"}:
            assert all(each in new[key] for each in old[key]), name


def test_the_full_profile_keeps_its_instances(released, capsys):
    assert main(["--list", "--profile", "full"]) == 0
    old = (released / "full-profile.txt").read_text().split()
    assert old and not set(old) - set(capsys.readouterr().out.split())
