"""Fits under Lightning on two ranks that it starts itself, with workers, accumulation and mixed precision."""

import time

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class PatientLoader(DataLoader):
    def __iter__(self):
        time.sleep(0.2)  # A fork can deadlock Python 3.11 while one of gloo's threads is finishing a collective.
        return super().__iter__()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        torch.full((1,), self.global_step, dtype=torch.int16)
        loss = self.net(batch[0]).square().mean()
        if self.global_rank == 0:
            print(loss.item().hex())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    torch.manual_seed(0)
    loader = PatientLoader(TensorDataset(torch.randn(48, 4)), batch_size=4, num_workers=1)
    quiet = {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
        "logger": False,
    }
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2, **quiet}
    first = lightning.Trainer(max_epochs=1, precision="bf16-mixed", **options)
    first.fit(Model(), loader)
