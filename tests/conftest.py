import os
from unittest import mock

import pytest

_IMAGENET_DIR = os.environ.get("IMAGENET_DIR")
# On busy cores TVM's idle workers take minutes to finish spinning, and a process waits for them.
os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "0"
# So do those of BLAS and OpenMP, on cores that the other tests need.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}


@pytest.fixture(scope="session")
def imagenet():
    """The real images."""
    if not _IMAGENET_DIR:
        pytest.skip("IMAGENET_DIR is not set")
    return os.path.abspath(_IMAGENET_DIR)


@pytest.fixture(scope="session", autouse=True)
def no_imagenet_by_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("IMAGENET_DIR", raising=False)
        yield


@pytest.fixture(autouse=True)
def own_environment():
    """`predict` tells TVM to load no compiler, which a later test's subprocess would inherit."""
    with mock.patch.dict(os.environ):
        yield
