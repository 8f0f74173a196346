import pytest
from support.fake_toolchain import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)
