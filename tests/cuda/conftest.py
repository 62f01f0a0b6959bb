"""These tests run PTX through IREE's CUDA driver, on the stand-in. `make test-cuda` builds it."""

import itertools

import pytest
from support import standin, toolkit

from torchkiln.runtime.devices.cuda import pool
from torchkiln.targets import iree


@pytest.fixture(autouse=True)
def nothing_is_refused():
    """IREE ignores some errors. A test that expects one takes the report itself."""
    standin.report()
    yield
    assert not standin.report()["refusals"]


@pytest.fixture(scope="module")
def exact_buffers():
    """Without the slack of size classes, so that the stand-in sees an access just past the end."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "size_class", lambda size: max(size, 1))
        yield


@pytest.fixture(scope="module")
def ptx_files(tmp_path_factory):
    """The PTX of each module compiled so far. No kernel of any may spill registers."""
    original, files, numbers = iree.compile_input, [], itertools.count()

    def compile_and_assemble(*arguments):
        folder = tmp_path_factory.mktemp(f"ptx{next(numbers)}-")
        compiled = original(*arguments, [f"--iree-hal-dump-executable-binaries-to={folder}"])
        for file in folder.glob("*.ptx"):
            toolkit.assert_no_spills(file)
            files.append(file)
        return compiled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(iree, "compile_input", compile_and_assemble)
        yield files
