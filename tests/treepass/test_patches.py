import importlib
import inspect
import pkgutil
import subprocess
import sys
from typing import get_args

import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backends import flash_attn
from vllm.v1.worker.gpu import warmup

import treepass
from deployments.router.placement import PrefixRouter
from treepass import patches
from treepass.patches import PATCHES, PatchError, Place, check_patches, patch, patching
from treepass.worker.layers import attention

ELSEWHERE = "flash_attention" if current_platform.is_cpu() else "cpu_rank"
HERE = [place for place in PATCHES if place != ELSEWHERE]


@pytest.fixture
def unchecked(monkeypatch):
    """As in a new process."""
    monkeypatch.setattr(patches, "_check", patches._check.__wrapped__)


@pytest.mark.parametrize("place", HERE)
def test_the_installed_versions_have_all_that_is_listed(place):
    assert check_patches(place) is None


def test_some_process_checks_every_entry():
    assert PATCHES.keys() == set(get_args(Place))


def test_a_missing_target_is_named(unchecked, monkeypatch):
    monkeypatch.delattr(warmup, "_cap_num_warmup_reqs")
    message = r"relies on vllm\.v1\.worker\.gpu\.warmup\._cap_num_warmup_reqs\(.*it is missing"
    with pytest.raises(PatchError, match=message):
        check_patches("rank")


@pytest.mark.parametrize(
    ("owner", "entry", "problem"),
    [
        ("vllm.v1.gone", "name", "cannot be imported"),
        ("vllm.v1.request:Gone", "name", "cannot be imported"),
        ("vllm.v1.request:Request", "_gone", "it is missing"),
        ("vllm.v1.request:Request", "+is_finished", "that name is taken"),
        ("queue:Queue", "put(item, block)", r"it now takes \(item, block, timeout\)"),
        ("queue:Queue", "put(block, ...)", r"it now takes \(item, block, timeout\)"),
    ],
)
def test_a_changed_target_is_explained(monkeypatch, owner, entry, problem):
    monkeypatch.setitem(PATCHES, "core", {owner: {entry: "Why"}})
    with pytest.raises(PatchError, match=problem):
        check_patches("core")


def test_only_what_is_listed_can_be_replaced():
    stock = warmup._cap_num_warmup_reqs
    with patching(warmup, "_cap_num_warmup_reqs", min):
        assert warmup._cap_num_warmup_reqs is min
    assert warmup._cap_num_warmup_reqs is stock
    with pytest.raises(PatchError, match=r"warmup\._run_step is not in"):
        patch(warmup, "_run_step", min)


def list_our_classes():
    yield PrefixRouter
    for found in pkgutil.walk_packages(treepass.__path__, "treepass."):
        is_runnable = current_platform.is_cpu() or not found.name.startswith("treepass.cpu.")
        if is_runnable and not found.name.endswith("embedder"):
            module = importlib.import_module(found.name)
            classes = filter(inspect.isclass, vars(module).values())
            yield from (kind for kind in classes if kind.__module__ == found.name)


def test_every_override_is_listed():
    listed = [
        (pkgutil.resolve_name(owner), entry.partition("(")[0])
        for place in HERE
        for owner, entries in PATCHES[place].items()
        for entry in entries
    ]
    unlisted = []
    for kind in list_our_classes():
        bases = [base for base in kind.__mro__ if base.__module__.startswith(("vllm.", "ray."))]
        names = {name for owner, name in listed if owner in kind.__mro__}
        for name in vars(kind).keys() - names:
            stocks = [getattr(base, name) for base in bases if name in vars(base)]
            is_abstract = any(getattr(s, "__isabstractmethod__", False) for s in stocks)
            is_method = any(map(inspect.isroutine, stocks)) and not name.startswith("__")
            if is_method and not is_abstract:
                unlisted.append(f"{kind.__name__}.{name}")
    assert unlisted == []


def test_reading_the_list_imports_no_engine():
    code = "import sys, treepass.patches; print({'ray', 'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_flash_attention_is_changed_only_while_keys_are_hidden(unchecked, monkeypatch):
    def attend(q, seqused_k, causal=True, return_softmax_lse=False, out=None):
        return (q, seqused_k) if return_softmax_lse else seqused_k

    def run_backend():
        return flash_attn.flash_attn_varlen_func(q=None, seqused_k=torch.tensor([9, 7]))

    monkeypatch.setattr(flash_attn, "flash_attn_varlen_func", attend, raising=False)
    hider = attention._install_key_hider.__wrapped__()
    monkeypatch.setattr(attention, "_install_key_hider", lambda: hider)
    for _ in range(2):
        seen = attention.attend_older_keys(run_backend, torch.tensor([4, 0, 1]))
        assert seen.tolist() == [5, 7]
        assert run_backend().tolist() == [9, 7]
