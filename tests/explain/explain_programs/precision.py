"""Faults of float16, and of loss scaling."""

import torch
import torch.nn.functional as F
from torch import nn

from explain_programs.kit import INF, allowed, batch, fault, mlp, train


@fault("forward", "overflow", "finfo", step=2, report="google/flax#982")
def large_mask_constant_in_float16():
    model = mlp(outputs=4).half()

    def loss(step):
        bias = (~allowed(step, 2) * -1e9).half()  # cause
        return (model(batch().half()) + bias).softmax(1)[:, 0].float().mean()

    train(model, loss, optimizer=torch.optim.SGD(model.parameters(), lr=0.01))


@fault("forward", "overflow", "mask", step=2, report="NVIDIA-NeMo/Automodel#2658")
def lowest_number_added_twice():
    model, lowest = mlp(outputs=4), torch.finfo(torch.float32).min

    def loss(step):
        causal, padding = ~allowed(step, 2) * lowest, ~allowed(step, 2) * lowest
        bias = causal + padding  # cause
        return (model(batch()) + bias).softmax(1)[:, 0].mean()

    train(model, loss)


@fault("backward", "overflow", "float32", step=2, report="xlite-dev/LeetCUDA#335")
def rms_norm_squares_in_float16():
    gain = nn.ParameterList([torch.ones(4, dtype=torch.float16)])

    def loss(step):
        h = gain[0] * batch(step, 2, 40000.0).half()
        squares = h.pow(2).mean(1, keepdim=True)  # cause
        return (h * torch.rsqrt(squares + 1e-3)).float().square().mean()

    train(gain, loss, optimizer=torch.optim.SGD(gain.parameters(), lr=0.01))


@fault("forward", "zero-over-zero", "rounds to 0", step=2)
def epsilon_vanishes_in_float16():
    model = nn.Linear(4, 4, bias=False).half()

    def loss(step):
        return F.normalize(model(batch(step, 2).half()))[:, 0].float().mean()  # cause

    train(model, loss, optimizer=torch.optim.SGD(model.parameters(), lr=0.01))


@fault("forward", "overflow", "float16", step=3)
def attention_scores_overflow():
    project = nn.Linear(4, 16)

    def loss(step):
        q = project(batch(step, 3, 400.0))
        scores = q @ q.T  # cause
        scores = scores.masked_fill(~allowed(columns=8), -INF) / 4
        return (scores.softmax(1) @ q).float().mean()

    train(project, loss, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**20))


@fault("forward", "overflow", "attention", step=2)
def fused_attention_overflows():
    project = nn.Linear(4, 4)

    def loss(step):
        q = project(batch(step, 2, 1e20)).view(1, 1, 8, 4)
        return F.scaled_dot_product_attention(q, q, q, is_causal=True).mean()  # cause

    train(project, loss)


@fault("forward", "overflow", "sum")
def sum_of_many_float16_losses():
    model = nn.Linear(4, 1).half()

    def loss(step):
        errors = (model(batch(rows=512).half()) - 20).square()
        return errors.sum() / len(errors)  # cause

    train(model, loss, optimizer=torch.optim.SGD(model.parameters(), lr=0.01))


@fault("forward", "overflow", "batch_norm", step=2)
def outlier_ruins_the_running_variance():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))

    def loss(step):
        return model(batch(step, 2, 1e25)).square().mean()  # cause

    train(model, loss)


@fault("optimizer", "division-by-zero", "float16")
def rmsprop_on_float16_weights():
    model = nn.Linear(4, 1).half()
    optimizer = torch.optim.RMSprop(model.parameters())
    for _ in range(2):
        (model(batch().half()).mean() * 1e-4).backward()
        optimizer.step()  # cause


@fault("backward", "infinite-gradient", "sqrt", report="facebookresearch/WSL-Images#9")
def loss_scale_collapses_on_a_root_of_zero():
    model = mlp(outputs=4)

    def loss(step):
        z = model(batch()).float()
        other = z if step >= 6 else z + 1
        return (z[:, None] - other).square().sum(2).sqrt().mean()  # cause

    train(model, loss, steps=18, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**20))


@fault("backward", "overflow", "float16", report="ymcui/Chinese-LLaMA-Alpaca#534")
def loss_scale_collapses_on_a_steep_function():
    model = nn.Linear(4, 4)

    def loss(step):
        h = model(batch()).sigmoid() * 1e-3
        return h.reciprocal().float().mean()  # cause

    train(model, loss, steps=30, scaler=torch.amp.GradScaler("cpu"))


@fault("backward", "infinite-gradient", "sqrt")
def loss_scale_sinks_though_some_steps_pass():
    model = nn.Linear(4, 4, bias=False)

    def loss(step):
        return model(batch(step % 4 > 0, True)).float().square().sum(1).sqrt().mean()  # cause

    train(model, loss, steps=28, scaler=torch.amp.GradScaler("cpu"))


@fault("forward", "overflow", "float16", step=2)
def masked_attention_layer_overflows():
    attention = nn.MultiheadAttention(4, 1, batch_first=True).half()

    def loss(step):
        x = torch.randn(8, 4, 4).half() * (900 if step == 2 else 1)
        return attention(x, x, x, key_padding_mask=~allowed())[0].float().mean()  # cause

    train(attention, loss, optimizer=torch.optim.SGD(attention.parameters(), lr=0.01))


@fault("backward", "root-of-negative")
def scaler_skips_every_step_for_a_discarded_root():
    model = mlp()

    def loss(step):
        y = model(batch(rows=32))
        y = y - y.mean()
        return torch.where(y > 0, y.sqrt(), y).float().mean()  # cause

    train(model, loss, steps=10, scaler=torch.amp.GradScaler("cpu"))


@fault("forward", "log-of-zero", "wider type")
def clamp_rounds_away_in_bfloat16():
    p = batch(0, 0, 20.0).bfloat16().sigmoid().clamp(1e-4, 1 - 1e-4)
    print((1 - p).log().mean().item())  # cause


@fault("backward", "infinite-gradient", "1 - 1e-2")
def angle_in_bfloat16():
    model = nn.Linear(4, 1).bfloat16()
    train(model, lambda step: model(batch().bfloat16() * 99).tanh().acos().mean())  # cause


@fault("optimizer", "division-by-zero", "eps", step=0)
def adam_updates_all_its_float16_weights_in_one_op():
    weight = torch.ones(4, dtype=torch.float16, requires_grad=True)
    optimizer = torch.optim.Adam([weight], foreach=True)
    (weight * 1e-3).sum().backward()
    optimizer.step()  # cause
