"""Small copies to the device, where the host's time for them delays a step."""

import numpy as np
import torch


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Up to 64 KB, CUDA waits for nothing, and this is quicker than pinning a copy first."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def upload_into(destination: torch.Tensor, values: np.ndarray) -> None:
    destination.copy_(torch.from_numpy(values), non_blocking=True)
