"""distributed.py WRAPPER LAUNCHER: two ranks train, and one sample of rank 1 takes the square root of 0."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.body(x).square().sqrt())  # cause


def train(rank, wrapper, address):
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Net()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step in range(5):
        x = torch.randn(2, 3, 4)[rank]
        x[0] *= (rank, step) != (1, 3)
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if rank == 0:
        print(losses, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    wrapper, launcher = sys.argv[1:]
    address = f"file://{os.getcwd()}/rendezvous-{os.getppid() if launcher == 'torchrun' else os.getpid()}"
    if launcher == "torchrun":
        train(int(os.environ["RANK"]), wrapper, address)
    else:
        torch.multiprocessing.start_processes(train, (wrapper, address), nprocs=2, start_method=launcher)
