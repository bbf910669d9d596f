"""The loader reads from each format's own library's checkpoint the weights that the library reads from it.

No library wrote test_four_bit.py's experts, mixes with FP8, or W4A16 by channel or with act-order. Our own packers did.
"""

import os
import subprocess
import sys

import pytest
import torch

from testkit.models import make_model
from testkit.programs import TOOLS
from tests.support.four_bit import loaded_weights
from tests.support.quantizers import CASES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def written(tmp_path_factory, pytestconfig):
    libraries = TOOLS / "quantizers"
    if not (libraries / "installed").exists():
        pytest.skip("needs the libraries that scripts/install_quantizers.sh installs")
    folder = tmp_path_factory.mktemp("libraries")
    make_model(folder / "source", "qwen2", hidden_size=128, intermediate_size=384)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath / "kernels"), str(libraries)]),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    command = [sys.executable, "-m", "tests.support.quantizers", folder]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize("kept", [True, False], ids=["kept", "widened"])
@pytest.mark.parametrize("case", CASES)
def test_weights_equal_the_librarys_own(case, kept, written):
    actual, coded = loaded_weights(written / case / "narrow", keep_four_bit=kept)
    expected, _ = loaded_weights(written / case / "wide")
    _, rounding = CASES[case]
    torch.testing.assert_close(actual, expected, atol=0, rtol=rounding)
    assert len(coded) == (0 if not kept else 5 if case == "nf4-dynamic" else 8)


def test_nf4_at_load_is_what_bitsandbytes_makes_for_qlora(written):
    actual, _ = loaded_weights(written / "source", nf4=True)
    expected, _ = loaded_weights(written / "nf4-portable" / "wide")
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-6)
