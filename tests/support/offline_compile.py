"""Compiles our Triton kernels for cards that are not here, and prints the shared memory of each.

It runs as a process of its own, because the tests' Triton is the interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from vllm.utils import torch_utils

from tokentree.tree import TokenTree
from treepass.worker.batch import TreeChunk, TreeRequest
from treepass.worker.layers import attention_kernel, card, convolution_kernel, scan_kernel
from treepass.worker.layers.recurrence import ScanInputs
from treepass.worker.layers.settings import AttentionSettings
from treepass.worker.layers.tiles import Tiling, TreeTiles
from treepass.worker.layers.walk import Walks


def attend(dtype, head_size, has_older_keys=False, **features):
    query, ones = torch.zeros(16, 8, head_size, dtype=dtype), torch.ones(1)
    entries = torch.zeros(4, 2, 16, 2 * head_size, dtype=dtype)
    cache = attention_kernel.PagedCache(
        entries.to(torch.uint8) if "fp8_dtype" in features else entries,
        torch.zeros(1, 16, dtype=torch.int32),
        *3 * [ones],
    )
    tiling = Tiling(4, attention_kernel.choose_tile(head_size, dtype).num_rows, has_older_keys)
    attention_kernel.attend_tree(
        query,
        cache,
        query,
        AttentionSettings(0.1, **features),
        TreeTiles(tiling, 1, 16, "cpu"),
        torch.zeros(8, 16) if has_older_keys else None,
    )


def recur(dtype, key_size, value_size, is_delta_rule):
    tree, _ = TokenTree.pack([(1, 2), (1, 3)])
    walks = Walks.of([TreeChunk(TreeRequest(tree, 5), 0, 0, 0, 3)], 4, "cpu")
    unmixed, weight = torch.zeros(8, 512, dtype=dtype), torch.zeros(512, 4, dtype=dtype)
    convolution_kernel.convolve(unmixed, unmixed, walks.taps, weight, weight[:, 0], True)
    rows, gates = torch.zeros(3, 2, key_size, dtype=dtype), torch.zeros(3, 2)
    inputs = ScanInputs(rows, rows, rows, gates, gates, is_delta_rule)
    slots = torch.zeros(1, dtype=torch.int32)
    scan_kernel.scan(inputs, walks, torch.zeros(1, 2, value_size, key_size), slots, rows)


def compile_for(capability, shared_bytes):
    properties = {"max_shared_mem": shared_bytes, "multiprocessor_count": 40}
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=SimpleNamespace(get_device_properties=lambda _: properties),
    )
    triton.runtime.driver.set_active(driver)
    attention_kernel.choose_tile.cache_clear()
    card.describe_card.cache_clear()
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    attend(dtype, 64, fp8_dtype=torch.float8_e4m3fn, sinks=torch.zeros(8), soft_cap=5.0)
    attend(dtype, 128, has_older_keys=True)
    attend(dtype, 256, window=1024)
    attend(dtype, 512)
    recur(dtype, 128, 128, is_delta_rule=True)
    recur(dtype, 256, 64, is_delta_rule=False)


if __name__ == "__main__":
    stock_run, compiled = triton.JITFunction.run, []

    def only_compile(kernel, *args, warmup, **options):
        compiled.append(stock_run(kernel, *args, warmup=True, **options))

    triton.JITFunction.run = only_compile
    torch_utils.PIN_MEMORY = False
    found = {}
    for capability, shared_bytes in json.loads(sys.argv[1]).items():
        compile_for(int(capability), shared_bytes)
        found[capability] = [(kernel.name, kernel.metadata.shared) for kernel in compiled]
        compiled.clear()
    print(json.dumps(found))
