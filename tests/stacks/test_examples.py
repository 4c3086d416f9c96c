"""The pretraining examples, each against its real stack. Every job of this folder runs in an interpreter of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STACKS = Path(sys.prefix, "stacks")  # tools/test installs them apart, since other libraries act on finding them.
# TensorBoard would spend seconds on importing TensorFlow, and torchtitan's kernels for experts need a GPU's compiler.
PRELUDE = """import sys, unittest.mock
sys.modules["tensorflow"] = None
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = unittest.mock.MagicMock()"""


@pytest.mark.parametrize("stack", ["torchtitan", "megatron", "nanogpt", "jax"])
def test_the_example_trains_validates_and_resumes(stack, tmp_path):
    if stack != "nanogpt" and not (STACKS / stack).exists():
        pytest.skip(f"{stack} is not installed")
    settings = {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "docs/examples", STACKS])),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    command = [sys.executable, "-c", f"{PRELUDE}\nimport tests.stacks.with_{stack}"]
    ran = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True, timeout=200)
    assert ran.returncode == 0, ran.stderr[-5000:]
