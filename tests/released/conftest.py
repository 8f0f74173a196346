from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def released():
    """The folder of what record.py recorded."""
    return Path(__file__).with_name("0.1.0")
