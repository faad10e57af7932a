"""Real training libraries, on small models."""

import contextlib

import lightning
import pytest
import torch
import transformers
from support import line_marked

import eagerdbg

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(folder, context, steps=3, resume=None, change=lambda model: None):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, n_positions=8, vocab_size=50)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 8))]
    settings = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=2, gradient_accumulation_steps=2, bf16=True, use_cpu=True,
        dataloader_num_workers=1, logging_steps=1, save_steps=3, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), settings, train_dataset=rows)
    change(trainer.model)
    with context:
        trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_the_hugging_face_trainer_is_unchanged_healthy_and_keeps_its_step(tmp_path):
    assert fit(tmp_path, eagerdbg.record(tmp_path / "trace")) == fit(tmp_path, contextlib.nullcontext())
    run = eagerdbg.open(tmp_path / "trace")
    assert (run.explain().verdict, run.info().steps) == ("healthy", 3)
    fit(tmp_path, eagerdbg.record(tmp_path / "resumed"), steps=5, resume=str(tmp_path / "checkpoint-3"))
    assert {row.step for row in eagerdbg.open(tmp_path / "resumed").query(phase="backward")} == {3, 4}


class Root(torch.nn.Module):
    def forward(self, x):
        return x.sqrt()  # cause


def test_a_fault_planted_in_one_block_is_named(tmp_path):
    fit(
        tmp_path,
        eagerdbg.record(tmp_path / "trace"),
        change=lambda model: setattr(model.transformer.h[1].mlp, "act", Root()),
    )
    cause = eagerdbg.open(tmp_path / "trace").explain().cause
    assert (cause.module, cause.line) == ("transformer.h.1.mlp.act", line_marked(__file__))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_a_resumed_lightning_run_keeps_its_step(tmp_path):
    def trainer(epochs):
        return lightning.Trainer(max_epochs=epochs, accelerator="cpu", logger=False, enable_checkpointing=False)

    batches, first = torch.utils.data.DataLoader(torch.ones(3, 2)), trainer(1)
    first.fit(Regression(), batches)
    first.save_checkpoint(tmp_path / "saved.ckpt")
    with eagerdbg.record(tmp_path / "trace"):
        trainer(2).fit(Regression(), batches, ckpt_path=tmp_path / "saved.ckpt")
    assert [row.step for row in eagerdbg.open(tmp_path / "trace").query(op="addmm", phase="forward")] == [3, 4, 5]
