"""Compares the library with PyTorch, which runs on the CPU.

AFFINE_LIBRARY      the path of libaffine.so
AFFINE_DLPACK_SHIM  the path of dlpack_shim.c's library; without it, those tests skip
AFFINE_EXAMPLES     the directory of the built examples; without it, those tests skip
"""

import os
from pathlib import Path

import pytest
import torch
from binding import AffineError, Context


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["cpu", "cuda"], help="test only this device; exit with 77 if it is unavailable"
    )


def get_unavailable_reason(device):
    try:
        with Context(device):
            return None
    except AffineError as error:
        return str(error)


def pytest_sessionstart(session):
    device = session.config.getoption("device")
    if device and (reason := get_unavailable_reason(device)):
        pytest.exit(reason, returncode=77)
    torch.set_num_threads(1)  # The tensors are small, and idle threads would spin against the library's.


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        device = metafunc.config.getoption("device")
        metafunc.parametrize(
            "device", [device] if device else ["cpu"] if get_unavailable_reason("cuda") else ["cpu", "cuda"]
        )


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(int(os.environ.get("AFFINE_TEST_SEED", "0")))


@pytest.fixture
def context(device):
    with Context(device) as opened:
        yield opened


@pytest.fixture
def examples_directory():
    if "AFFINE_EXAMPLES" not in os.environ:
        pytest.skip("AFFINE_EXAMPLES is not set")
    return Path(os.environ["AFFINE_EXAMPLES"])
