"""Host arrays to the device, without waiting for it."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        # Only a copy from pinned memory is sure not to wait for the work already queued.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
