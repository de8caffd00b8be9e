"""Two gloo ranks on the loopback interface. Each rank runs this file as a script."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import fused_lstm.torch as flt

IDS = torch.arange(48).view(4, 12) * 7 % 30


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = flt.EmbeddingDropout(30, 5, p=0.5, batch_first=True)
        self.lstm = flt.LSTM(5, 6, 2, batch_first=True, dropout=0.5)
        self.cell = flt.LSTMCell(6, 3)
        self.double()

    def forward(self, ids):
        y, _ = self.lstm(self.embedding.tokens(ids))
        return self.cell(y.mean(1))[0].square().mean()


def run_rank(rank, directory):
    store = distributed.FileStore(str(directory / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = Model().eval()
    parallel = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # The second pass uses rebuilt buckets.
        model.zero_grad()
        parallel(IDS.chunk(2)[rank]).backward()
    model.train()
    torch.manual_seed(1)
    dropped = model.embedding(IDS), model.lstm(torch.ones(4, 12, 5, dtype=torch.float64))[0]
    torch.save(([p.grad for p in model.parameters()], dropped), directory / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_give_the_gradients_of_one_process_and_draw_their_own_masks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=environment)
        for rank in "01"
    ]
    try:
        model = Model().eval()
        model(IDS).backward()
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    (first, first_masks), (second, second_masks) = (torch.load(tmp_path / f"{r}.pt") for r in "01")
    for gradients in (first, second):
        expected = [p.grad for p in model.parameters()]
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-15)
    for ours, theirs in zip(first_masks, second_masks, strict=True):
        assert not torch.equal(ours, theirs)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
