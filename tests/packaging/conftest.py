import pytest
from support.installed import build_folder


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return build_folder(tmp_path_factory.mktemp("library"))
