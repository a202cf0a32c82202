import json
import os
import subprocess
import sys

# By compute capability, the most that one program may take: T4, A100, RTX 30, RTX 40, H100, B200
# and RTX 50.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def test_every_kernel_compiles_for_every_card_and_fits_its_shared_memory():
    limits = {str(capability): kib * 1024 for capability, kib in SHARED_KIB.items()}
    command = [sys.executable, "-m", "tests.support.offline_compile", json.dumps(limits)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "VLLM_PLUGINS": ""}
    printed = subprocess.check_output(command, env=environment, text=True)
    compiled = json.loads(printed.splitlines()[-1])
    for capability, limit in limits.items():
        names = {name for name, _ in compiled[capability]}
        assert names == {"_attend", "_convolve", "_weigh", "_scan"}
        assert max(size for _, size in compiled[capability]) <= limit, compiled
