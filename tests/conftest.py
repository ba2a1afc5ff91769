import socket

import pytest
from hypothesis import settings

from tfglow.engine.runtime import start_tensorflow

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keep the tests, and the programs that they start, away from the user's caches and data."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))  # never listens, so any download is refused on this host
        patch.setenv("TFGLOW_MIRROR", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        patch.setenv("TFGLOW_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        patch.delenv("TFGLOW_DATA", raising=False)
        patch.setenv("HWLOC_COMPONENTS", "-gl")  # mpiexec would probe whatever listens on ports 6000-6009
        # The tests ask whether XLA compiles a graph, not whether the code is fast.
        patch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
        yield


@pytest.fixture(scope="session")
def tf():
    start_tensorflow()
    import tensorflow

    return tensorflow
