import pytest
from support.fake_toolchain import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    """With one host source of its many: each build would only stand in for compiling the rest."""
    sandbox = Sandbox(tmp_path)
    sources = sandbox.include.parent / "src"
    for path in set(sources.rglob("*.cpp")) - {sources / "api/catalog.cpp"}:
        path.unlink()
    sandbox.environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return sandbox


@pytest.fixture
def whole_sandbox(tmp_path):
    return Sandbox(tmp_path)
