import pytest

from nnxprof import memory


@pytest.fixture(autouse=True)
def no_global_profiler():
    memory.clear_global_profiler()
    yield
    memory.clear_global_profiler()
