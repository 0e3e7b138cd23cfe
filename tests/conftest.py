import os
import tempfile

import pytest

from vllm_ssd import portable

# Before Triton is imported, which reads the interpreter's switch once. With a GPU, the
# engine and kernel tests run on it; VLLM_SSD_PORTABLE=1 keeps them on the CPU.
if os.environ.get(portable.SWITCH) == "1" or not portable._has_gpu():
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(VLLM_NO_USAGE_STATS="1", TOKENIZERS_PARALLELISM="false")
# On a GPU, Triton would round float32 to TF32, and the tests compare exact tokens.
os.environ["TRITON_F32_DEFAULT"] = "ieee"
# Tests run several engines on the same cores, where spinning threads starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shared drafter's key is made here, and not in the user's home.
_CONFIG_HOME = tempfile.TemporaryDirectory()
os.environ["XDG_CONFIG_HOME"] = _CONFIG_HOME.name


# Every drafter takes the last cores that it may use, so each worker gets its own.
_ALL_CORES = sorted(os.sched_getaffinity(0))
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    share = _ALL_CORES[int(worker[2:]) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])]
    os.sched_setaffinity(0, share or _ALL_CORES)


@pytest.fixture(scope="session")
def all_cores():
    return set(_ALL_CORES)


def pytest_collection_modifyitems(items):
    for item in items:
        if "engine" in item.path.parent.parts[-1:]:
            item.add_marker(pytest.mark.engine)
        if item.get_closest_marker("gpu") and "TRITON_INTERPRET" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    items.sort(key=lambda item: item.get_closest_marker("engine") is not None)


@pytest.fixture(scope="session")
def real_draft():
    from support.models import DRAFT

    from vllm_ssd.measure.download import download

    download(DRAFT)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))
