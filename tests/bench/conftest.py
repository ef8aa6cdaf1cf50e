import pytest


@pytest.fixture(autouse=True, scope="module")
def _private_cache(tmp_path_factory):
    """For fixtures that run a benchmark before any one test's own cache is set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIB_CACHE_PATH", str(tmp_path_factory.mktemp("cache")))
        yield
