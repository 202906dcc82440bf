import numpy as np
import torch

from lmcli.data.packing import TokenSequence, pack
from lmcli.model.architectures import new_config
from lmcli.model.network import Network


def test_the_mean_of_many_rows_does_not_overflow_in_half_precision():
    network = Network(new_config("modernbert", vocab_size=8, layers=1, width=64, max_length=512, heads=()))
    network.place(torch.device("cpu"), torch.float16, "torch")
    packed = pack([TokenSequence(np.zeros(512, np.int64), np.arange(512))])
    with network.autocast():
        assert network.mean_of_rows(torch.full((512, 64), 200.0, dtype=torch.float16), packed).eq(200).all()
