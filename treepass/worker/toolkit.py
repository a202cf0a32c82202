"""A CUDA toolkit for FlashInfer, made of the wheels that vLLM installs."""

import os
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import ninja
from triton.backends.nvidia.driver import libcuda_dirs
from vllm import envs


@cache
def use_toolkit_of_wheels() -> None:
    """The wheels lack only a toolkit's layout, which links in vLLM's cache folder give them."""
    wheels = Path(str(metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))
    links = {
        "bin": wheels / "bin",
        "include": wheels / "include",
        "nvvm": wheels / "nvvm",
        "lib64/libcudart.so": wheels / "lib/libcudart.so.13",
        "lib64/libcuda.so": Path(libcuda_dirs()[0], "libcuda.so.1"),
    }
    # FlashInfer compiles again if this path changes, and environments may share the cache.
    name = sha256(repr(links).encode()).hexdigest()[:16]
    home = Path(envs.VLLM_CACHE_ROOT, "treeserve-cuda", name)
    (home / "lib64").mkdir(parents=True, exist_ok=True)
    for link, target in links.items():
        with suppress(FileExistsError):
            (home / link).symlink_to(target)
    os.environ["CUDA_HOME"] = str(home)
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
    # Each takes about 1 GB, and ninja would run one for each of the node's cores.
    os.environ.setdefault("MAX_JOBS", "8")
