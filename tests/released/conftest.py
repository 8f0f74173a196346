from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def first():
    """What the release at commit 73bb9e2 wrote. Each folder's record.py made it."""
    return HERE / "0.1.0"


@pytest.fixture(scope="session")
def second():
    return HERE / "0.1.0-c74c836"


@pytest.fixture(params=["first", "second"])
def released(request):
    return request.getfixturevalue(request.param)
