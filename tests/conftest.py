import contextlib
import os

import pytest
import torch

os.environ["CASTIRON_VERIFY"] = "1"  # every Options that a test or its subprocess makes then runs the verifiers


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="run the PTX of every GPU kernel that a test interprets")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    """One cache for the whole run, so that tests share the runtime and common kernels, but never the user's."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CASTIRON_CACHE_DIR", str(base / "castiron"))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(base / "pytorch"))
        patch.delenv("CASTIRON_STRICT", raising=False)
        patch.delenv("CASTIRON_REMOTE_CACHE", raising=False)
        yield


@pytest.fixture(autouse=True)
def fresh_state():
    import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)

    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def usable_gpu():
    """A fault on the GPU would fail every later test of its process, so that worker makes way for a new one."""
    yield
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(scope="session")
def emulator():
    from tools.emulator import shared_emulator

    return shared_emulator()


@pytest.fixture(autouse=True)
def emulation(request):
    with request.getfixturevalue("emulator").in_use() if request.config.option.emulate else contextlib.nullcontext():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    """Where `helpers.scheduling` compiles and runs a function."""
    return request.param


@pytest.fixture(scope="session")
def tagger(tmp_path_factory, scratch_cache):
    """A model and its export, which tests must copy before they change it."""
    from helpers.exporting_cases import HERE, Tagger, export_tagger

    torch.manual_seed(1)  # tests start from 0, and the models that they make must differ from this
    model = Tagger().eval()
    return model, export_tagger(model, tmp_path_factory.mktemp("tagger") / "out", archs=HERE)
