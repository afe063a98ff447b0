"""Each model comes as a pair: stock, and paged."""

import gc

import pytest

from paged_caches import PAGED, WINDOWED
from small_models import pair


@pytest.fixture(autouse=True)
def no_collector():
    """A cache has to free its blocks when it is dropped, and not at the next collection."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def models():
    return pair("qwen3", PAGED)


@pytest.fixture
def windowed():
    return pair("llama", PAGED, **WINDOWED)
