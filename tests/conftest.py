import os
from pathlib import Path

import hypothesis
import jax
import pytest
from browser import lab, page  # noqa: F401

# Otherwise the first worker takes three quarters of a GPU, and leaves the others too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

hypothesis.settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


@pytest.fixture
def public():
    """The path of a public data file. None of them is in the repository."""

    def path_of(name):
        path = Path(os.environ.get("WORKBENCH_DATA", "data"), name)
        if not path.exists():
            pytest.skip(f"needs {name} in WORKBENCH_DATA: docs/benchmarks.md says where it is from")
        return path

    return path_of


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "public" in getattr(item, "fixturenames", ()):
            item.add_marker("public_data")
