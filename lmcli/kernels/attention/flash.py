"""Attention through the variable-length FlashAttention kernel that CUDA builds of PyTorch include."""

import numpy as np
import torch
from torch import Tensor

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.spans import Spans
from lmcli.kernels.transfer import to_device


class FlashPlan:
    @staticmethod
    def covers(spans: Spans) -> bool:
        """The kernel cannot place chosen rows, and takes a longest length of 1 for a decoding step.

        Cross-attention, where a sequence may have no queries, is left to SDPA too.
        """
        return spans.queries_are_keys and spans.sequence_lengths.max(initial=0) > 1

    def __init__(self, spans: Spans, device: torch.device):
        self.offsets = to_device(np.unique(spans.query_offsets).astype(np.int32), device)
        self.longest = int(spans.sequence_lengths.max())
        self.causal = spans.causal
        self.window_left = -1 if spans.window is None else spans.window
        self.window_right = 0 if spans.causal and spans.window is not None else self.window_left

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        seed: Tensor | None,
        scale: float,
        bias: PositionBias | None,
    ) -> Tensor:
        if bias is not None:
            raise ValueError("FlashAttention takes no position bias. Name the bias when you make the layout.")
        # The operator under the public `varlen_attn`, which leaves its dropout out.
        return torch.ops.aten._flash_attention_forward(
            q,
            k,
            v,
            self.offsets,
            self.offsets,
            self.longest,
            self.longest,
            dropout,
            self.causal,
            False,
            scale=scale,
            window_size_left=self.window_left,
            window_size_right=self.window_right,
        )[0]
