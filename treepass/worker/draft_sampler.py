"""Samples a drafter's tokens as the target will, for rows that are no requests of vLLM's."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample import sampler

from speculative.drafter.chances import estimate_chances
from tokentree.tree import Ints
from treepass.messages.rollout import Rollout
from treepass.worker.transfer import upload

# Enough to tell how sure the model is.
_MIN_CANDIDATES = 8


class DraftSampler:
    """For the passes of one rollout."""

    def __init__(self, rollout: Rollout, logits: torch.Tensor) -> None:
        self._rollout, self._device = rollout, logits.device
        samplings, vocab_size = rollout.samplings, logits.shape[1]
        least = _MIN_CANDIDATES if rollout.min_chance else 0
        self._num_candidates = min(vocab_size, max(least, rollout.num_candidates))
        self._rows, self._seeds = self._upload([range(len(samplings)), [s.seed for s in samplings]])
        self._temperatures = self._upload([s.temperature for s in samplings], np.float32)
        self._divisors = self._upload_unless([s.temperature or 1 for s in samplings], 1, np.float32)
        top_ks = [min(s.top_k, vocab_size) if s.top_k > 0 else vocab_size for s in samplings]
        self._top_k = self._upload_unless(top_ks, vocab_size, np.int32)
        self._top_p = self._upload_unless([s.top_p for s in samplings], 1, np.float32)
        self._min_p = self._upload_unless([s.min_p for s in samplings], 0, np.float32)
        self._bias = self._make_bias(logits)
        penalties = [s.repetition_penalty for s in samplings]
        self._penalties = self._upload_unless(penalties, 1, np.float32)
        if self._penalties is not None:
            seen = [
                row * vocab_size + np.minimum(text, vocab_size - 1)
                for row, text in rollout.penalised.items()
            ]
            places = async_tensor_h2d(np.concatenate(seen), self._device)
            self._is_seen = torch.zeros_like(logits, dtype=torch.bool)
            self._is_seen.view(-1).index_fill_(0, places, True)
        self._tokens: list[torch.Tensor] = []
        self._logprobs: list[torch.Tensor] = []
        self._reach = np.ones(len(samplings))

    @property
    def is_hopeless(self) -> bool:
        """Whether a further token is unlikely to be accepted in any row."""
        return bool(self._reach.mean() < self._rollout.min_chance)

    def sample(self, logits: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        filters = self._top_k, self._top_p, self._min_p, self._bias, self._penalties
        is_scaled = bool(self._num_candidates) and self._divisors is not None
        if is_processed := is_scaled or any(f is not None for f in filters):
            logits = self._process(logits.float())
        tokens: torch.Tensor = sampler.gumbel_sample(  # type: ignore[attr-defined]
            logits,
            self._rows,
            self._temperatures,
            self._seeds,
            positions,
            apply_temperature=not is_processed,
            is_drafting=False,
        )
        candidates = tokens[:, None]
        if self._num_candidates:
            likeliest = logits.topk(self._num_candidates).indices
            if not self._tokens and any(self._rollout.ranks):
                tokens = self._take_runners_up(tokens, likeliest)
            candidates = torch.cat([tokens[:, None], likeliest], 1)
            if self._rollout.with_distribution:
                logits = logits.log_softmax(1, torch.float32)
            self._logprobs.append(logits.gather(1, candidates))
        self._tokens.append(candidates)
        if self._penalties is not None:
            self._is_seen.scatter_(1, tokens[:, None], True)
        if self._rollout.min_chance:
            self._judge(positions)
        return tokens

    def collect(self) -> tuple[Ints, NDArray[np.float32]]:
        """[row, pass, candidate]: the tokens, and their log-probabilities."""
        logprobs = None
        if self._logprobs:
            # The next copy waits for this one too.
            logprobs = torch.stack(self._logprobs, 1).float().to("cpu", non_blocking=True)
        tokens = torch.stack(self._tokens, 1).int().cpu().numpy()
        return tokens, np.zeros(tokens.shape, np.float32) if logprobs is None else logprobs.numpy()

    def _take_runners_up(self, tokens: torch.Tensor, likeliest: torch.Tensor) -> torch.Tensor:
        ranks = self._upload(self._rollout.ranks)
        counts = (likeliest != tokens[:, None]).cumsum(1)
        places = (counts < ranks[:, None]).sum(1)
        return likeliest[self._rows, places].where(ranks > 0, tokens)

    def _process(self, logits: torch.Tensor) -> torch.Tensor:
        if self._bias is not None:
            logits += self._bias
        if self._penalties is not None:
            factors = self._penalties[:, None].where(self._is_seen, 1.0)
            logits = (logits / factors).where(logits > 0, logits * factors)
        if self._divisors is not None:
            logits /= self._divisors[:, None]
        if self._min_p is not None:
            floors = logits.amax(1) + self._min_p.log()
            logits.masked_fill_(logits < floors[:, None], -torch.inf)
        return apply_top_k_top_p(logits, self._top_k, self._top_p)

    def _judge(self, positions: torch.Tensor) -> None:
        """This waits for the device."""
        last = (t[:, None].cpu().numpy() for t in (self._tokens[-1], self._logprobs[-1].float()))
        chances = estimate_chances(self._rollout.samplings, positions.tolist(), *last)
        self._reach *= chances[:, 0, 0]

    def _make_bias(self, logits: torch.Tensor) -> torch.Tensor | None:
        vocab_size, masks = logits.shape[1], self._rollout.masks
        entries = [
            (row, token, bias)
            for row, sampling in enumerate(self._rollout.samplings)
            for token, bias in (sampling.logit_bias or {}).items()
            if token < vocab_size
        ]
        if not (entries or masks):
            return None
        bias = torch.zeros_like(logits, dtype=torch.float32)
        if entries:
            rows, tokens, values = zip(*entries, strict=True)
            bias[self._upload(rows), self._upload(tokens)] = self._upload(values, np.float32)
        if masks:
            words = async_tensor_h2d(np.stack(list(masks.values())), self._device)
            bits = words[..., None] >> torch.arange(32, device=self._device, dtype=torch.int32) & 1
            bias[self._upload(list(masks))] += bits.flatten(1)[:, :vocab_size].log()
        return bias

    def _upload(self, values: Sequence[object], dtype: type = np.int64) -> torch.Tensor:
        return upload(np.array(values, dtype), self._device)

    def _upload_unless(
        self, values: Sequence[float], neutral: float, dtype: type
    ) -> torch.Tensor | None:
        return self._upload(values, dtype) if any(v != neutral for v in values) else None
