import os
import subprocess
import sys

BUILD = """
from treepass.worker.toolkit import use_toolkit_of_wheels
use_toolkit_of_wheels()
from flashinfer.jit.quantization import gen_quantization_module
gen_quantization_module().build(verbose=False)
"""


def test_flashinfer_builds_for_an_a100_with_nothing_but_wheels_and_a_c_compiler(tmp_path):
    """With its smallest module, and an empty library in the driver's place."""
    empty = ["g++", "-shared", "-x", "c", os.devnull, "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(empty, check=True)
    folders = ["TRITON_LIBCUDA_PATH", "FLASHINFER_WORKSPACE_BASE", "VLLM_CACHE_ROOT", "CUDA_HOME"]
    environment = os.environ | dict.fromkeys(folders, str(tmp_path))
    environment |= {"PATH": "/usr/bin:/bin", "FLASHINFER_CUDA_ARCH_LIST": "8.0"}
    subprocess.run([sys.executable, "-c", BUILD], env=environment, check=True)
    assert len(list(tmp_path.rglob("quantization.so"))) == 1
