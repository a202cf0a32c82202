"""Tiny models with random weights, and their scores from `transformers`."""

import shutil
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
    PreTrainedModel,
    ProcessorMixin,
)

from tests.support import images
from tests.support.processors import PROCESSORS
from tests.support.tokenizers import byte_level
from tokentree.tree import count_shared

VOCAB_SIZE = 512
_SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    # Large enough that a wrong mask or position moves the probabilities far.
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_WINDOWED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_MROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
    "partial_rotary_factor": 0.25,
}
FAMILIES = {
    "qwen3": {},
    "gemma2": _WINDOWED | {"attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 32},
    # Layers with different heads, and layers that read another's cache.
    "gemma4_text": {
        "sliding_window": 24,
        "layer_types": 2 * _WINDOWED["layer_types"],
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    # Sinks, a window and experts.
    "gpt_oss": _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        "attention_chunk_size": 32,
        "no_rope_layers": [1, 0],
        "attn_temperature_tuning": False,
        "moe_layers": [],
        "interleave_moe_layer_step": 0,
        "intermediate_size_mlp": 128,
    },
    "qwen3_5_text": _DELTA_NET,
    # The same with a vision tower, and so with M-RoPE.
    "qwen3_5": _DELTA_NET | {"rope_parameters": _MROPE},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "mamba_n_groups": 1,
        "mamba_chunk_size": 32,
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "num_attention_heads": 2,
    },
    # Mamba 2 with groups of heads, and experts that have no gate.
    "nemotron_h": {
        "hybrid_override_pattern": "M*E",
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 32,
        "n_routed_experts": 4,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 64,
    },
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 32},
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "num_attention_heads": 2,
        "conv_dim": 64,
        "block_auto_adjust_ff_dim": False,
        "block_dim": 64,
    },
}
# In rows with fewer numbers than it has threads, vLLM's GPU norm for Qwen3.5 races with itself.
_WIDE = {"hidden_size": 512, "initializer_range": 0.05}
_OTHER_FAMILIES = {
    # ALiBi, for which vLLM takes FlashAttention 2 on every card.
    "bloom": {"num_attention_heads": 2},
    # Heads as large as FlashInfer needs.
    "llama": {"head_dim": 64},
    # With the heads of the real models, for which vLLM has fused kernels.
    "qwen3_5_text-wide": (
        _DELTA_NET | _WIDE | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    ),
    "qwen3_5-wide": FAMILIES["qwen3_5"] | _WIDE,
    "qwen3_5-knowline": FAMILIES["qwen3_5"] | {"vocab_size": 768},
    "lfm2_vl": FAMILIES["lfm2"],
    "idefics3": {"model_type": "llama"},
    "gemma3": _WINDOWED | {"query_pre_attn_scalar": 32},
}


@dataclass(frozen=True)
class TinyModel:
    path: str
    module: PreTrainedModel
    processor: ProcessorMixin | None = None

    @classmethod
    def create(cls, family: str, folder: Path):
        torch.manual_seed(0)
        settings = _SHARED | (FAMILIES | _OTHER_FAMILIES)[family]
        model_type, builder, processor = family.partition("-")[0], AutoModelForCausalLM, None
        if model_type in PROCESSORS:
            processor, own_keys = PROCESSORS.get(family, PROCESSORS[model_type])()
            builder, settings = AutoModelForImageTextToText, {"text_config": settings} | own_keys
        config = AutoConfig.for_model(model_type, **deepcopy(settings))
        module = builder.from_config(config, attn_implementation="eager").eval()
        if family == "gemma3":  # it begins at zero, which would hide every image
            module.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.15)
        for weight in module.parameters():
            weight.data = weight.bfloat16()  # as real checkpoints are, so CPUs pack them
        module.save_pretrained(folder)
        if family in ("gemma3", "lfm2_vl"):  # vLLM reads the names of the published checkpoints
            weights = load_file(file := folder / "model.safetensors").items()
            save_file({k.replace("_tower.", "_tower.vision_model."): w for k, w in weights}, file)
        module.float()
        (processor or byte_level()).save_pretrained(folder)
        return cls(str(folder), module, processor)

    def adapt(self, folder: Path, seed, rank=4, **settings):
        """Its `path` is a LoRA adapter's, and its `module` has that adapter merged in."""
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(seed)
        layers = r"(?!.*(visual|vision|connector)).*\.\w*_proj\w*"
        settings = {"target_modules": layers, "init_lora_weights": False} | settings
        module = get_peft_model(deepcopy(self.module), LoraConfig(r=rank, **settings))
        module.save_pretrained(folder, save_embedding_layers=False)
        return TinyModel(str(folder), module.merge_and_unload().eval(), self.processor)

    def imitate(self, folder: Path, vocab_size=VOCAB_SIZE + 8):
        """A drafter that agrees about two times in three, and has a padded vocabulary."""
        torch.manual_seed(1)
        module = deepcopy(self.module)
        module.resize_token_embeddings(vocab_size, mean_resizing=False)
        for weight in module.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
        module.save_pretrained(folder)
        (self.processor or byte_level()).save_pretrained(folder)
        return TinyModel(str(folder), module)

    @property
    def engine_args(self):
        return {"language_model_only": True} if self.processor else {}

    def make_eagle_head(self, folder: Path):
        """For vLLM's own speculation, as is the next. Their drafts are mostly wrong."""
        config = AutoConfig.for_model("llama", **_SHARED | {"num_hidden_layers": 1})
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(folder)
        weights = AutoModelForCausalLM.from_config(config).model.layers.state_dict(prefix="layers.")
        del weights["layers.0.input_layernorm.weight"]
        save_file(weights | {"fc.weight": torch.randn(64, 128)}, folder / "model.safetensors")
        return str(folder)

    def with_mtp_head(self, folder: Path):
        shutil.copytree(self.path, folder, dirs_exist_ok=True)
        config = deepcopy(self.module.config)
        config.mtp_num_hidden_layers = 1
        config.save_pretrained(folder)
        head = self.module.model.layers[-1].state_dict(prefix="mtp.layers.0.")
        norms = ["norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"]
        head |= {f"mtp.{name}.weight": torch.zeros(64) for name in norms}
        head["mtp.fc.weight"] = torch.eye(64).repeat(1, 2)
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
        return TinyModel(str(folder), self.module)

    def next_logprobs(self, tokens, files=()):
        if files:
            return images.follow(self.module, images.process(self.processor, tokens, files), [])[0]
        return next_logprobs(self.module, tokens)

    def score(self, context, query):
        return score_forks(self.module, context, query)

    def score_with_images(self, context, files, query):
        inputs = images.process(self.processor, context, files)
        rows = [
            images.follow(self.module, inputs, f.path)[-1, list(f.choices)] for f in query.forks
        ]
        return np.concatenate(rows)


class CachingModel:
    """For a real model on CPUs: what a text shares with the one before it is not read again."""

    def __init__(self, module):
        self._module, self._cache, self._tokens = module, DynamicCache(), []

    @torch.no_grad()
    def next_logprobs(self, tokens):
        num_kept = count_shared(self._tokens, tokens[:-1])
        if num_dropped := len(self._tokens) - num_kept:
            self._cache.crop(-num_dropped)
        self._tokens = tokens
        ids = torch.tensor([tokens[num_kept:]])
        logits = self._module(ids, cache=self._cache, logits_to_keep=1).logits[0, 0]
        return logits.double().log_softmax(-1).numpy()


def score_forks(module, context, query):
    """What a scorer should return. A plain pass over a path scores all the forks along it."""
    by_path = {}
    for path in sorted((fork.path for fork in query.forks), key=len, reverse=True):
        if path not in by_path:
            rows = last_logprobs(module, [*context, *path], len(path) + 1)
            by_path |= {path[:depth]: row for depth, row in enumerate(rows)}
    return np.concatenate([by_path[fork.path][list(fork.choices)] for fork in query.forks])


def next_logprobs(module, tokens):
    return last_logprobs(module, tokens, 1)[0]


@torch.no_grad()
def last_logprobs(module, tokens, count):
    """What follows each of the last so many tokens."""
    ids = torch.tensor([tokens], device=module.device)
    logits = module(ids, use_cache=False, logits_to_keep=count).logits[0]
    return logits.double().log_softmax(-1).cpu().numpy()
