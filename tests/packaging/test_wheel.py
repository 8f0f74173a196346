"""Wheels, installed away from the checkout. .ci/check-install does so with real dependencies."""

import re
import shutil
import sys
import tarfile
import zipfile
from importlib import metadata

import pytest
from support.fake_toolchain import ROOT, Sandbox, edit_in_the_past
from support.installed import run

pytest.importorskip("hatchling")

TO_BUILD = {"jinja2", "ninja", "nvidia-cutlass"}


@pytest.fixture
def sandbox(tmp_path):
    sandbox = Sandbox(tmp_path)
    for name in ("pyproject.toml", "hatch_build.py", "LICENSE", "README.md", ".gitignore"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, sandbox.checkout)
    return sandbox


def package(sandbox, target, source=None):
    source = source or sandbox.checkout
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", source / "dist"]
    run(*command, cwd=source, env=sandbox.environment)
    return next((source / "dist").glob("*.whl" if target == "wheel" else "*.tar.gz"))


def install(sandbox, wheel):
    """Unpacks the wheel, and replaces the checkout with an empty folder."""
    site = sandbox.checkout.with_name("site")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    shutil.rmtree(sandbox.checkout)
    sandbox.checkout.mkdir()
    sandbox.environment["PYTHONPATH"] = str(site)
    return site


def required(site):
    """The names of what an installed wheel needs without any extra."""
    (distribution,) = metadata.distributions(path=[str(site)])
    return {re.match(r"[\w-]+", each)[0] for each in distribution.requires if "extra" not in each}


def test_a_wheel_made_from_the_sdist_generates_and_builds_on_first_use(sandbox, tmp_path):
    sandbox.generate()
    with tarfile.open(package(sandbox, "sdist")) as archive:
        assert not [name for name in archive.getnames() if "/emitted/build/" in name]
    run("tar", "xf", archive.name, "-C", tmp_path)
    wheel = package(sandbox, "wheel", next(tmp_path.glob("octile-*")))
    assert wheel.name.endswith("-py3-none-any.whl")
    site = install(sandbox, wheel)
    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names == {"octile", "octile_gen", "octile_templates"}
    assert (site / "octile/__init__.pyi").is_file()  # the package reads its names from it
    assert required(site) > TO_BUILD
    assert sandbox.load().is_relative_to(sandbox.cache)
    sandbox.python("-c", "from octile_gen.cli import main; raise SystemExit(main([]))")
    assert (sandbox.checkout / "emitted/build/liboctile.so").is_file()


def test_a_platform_wheel_needs_no_toolchain(sandbox):
    sandbox.generate()
    sandbox.environment["OCTILE_BUNDLE"] = "emitted/build/liboctile.so"
    wheel = package(sandbox, "wheel")
    assert "-py3-none-linux_" in wheel.name
    site = install(sandbox, wheel)
    sandbox.environment["OCTILE_NVCC"] = "/absent"
    assert required(site) and not required(site) & TO_BUILD
    for name in ("jinja2", "ninja"):
        (site / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    assert sandbox.load() == site / "octile/liboctile.so"
    assert "(from the package)" in sandbox.start("-m", "octile", "doctor").communicate()[0]
    (command,) = next(metadata.distributions(path=[str(site)])).entry_points.select(
        group="console_scripts"
    )
    generate = f"import sys, {command.module} as m; sys.exit(m.{command.attr}())"
    refusal = sandbox.python("-c", generate, "--emit-only", status=1).stderr
    assert "octile[build]" in refusal and "Traceback" not in refusal


def test_a_stale_library_is_not_bundled(sandbox):
    sandbox.generate()
    edit_in_the_past(sandbox.include / "octile.h")
    sandbox.environment["OCTILE_BUNDLE"] = "emitted/build/liboctile.so"
    stderr = sandbox.python("-m", "hatchling", "build", "-t", "wheel", status=1).stderr
    assert "not built from these sources" in stderr
