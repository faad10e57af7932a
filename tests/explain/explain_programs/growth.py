"""Overflows that growing parameters led to, and others that only happened while they grew."""

import torch
import torch.nn.functional as F
from torch import nn

from explain_programs.kit import batch, fault, mlp, train


def regression(model, scale=1.0):
    x = batch(rows=32) * scale
    return F.mse_loss(model(x), x.sum(1, keepdim=True))


@fault("optimizer", "runaway-growth", "learning rate", step=0)
def learning_rate_far_too_high():
    model = mlp(activation=nn.Identity)
    optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
    for _ in range(12):
        optimizer.zero_grad()
        regression(model).backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth", "learning rate", step=0)
def one_update_kills_the_model_and_momentum_carries_on():
    layers = [nn.Linear(8, 8, bias=False) for _ in range(11)]
    optimizer = torch.optim.SGD(nn.ModuleList(layers).parameters(), lr=3e4, momentum=0.9)
    for _ in range(8):
        hidden = torch.randn(16, 8)
        for layer in layers:
            hidden = hidden + layer(hidden)
        logits = hidden * hidden.square().mean(1, keepdim=True).rsqrt()  # All 0 once the squares overflow.
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, torch.randint(8, (16,))).backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth")
def slow_divergence():
    weight = nn.Parameter(torch.full((4,), 30.0, dtype=torch.float16))
    optimizer = torch.optim.SGD([weight], lr=1.006)
    for _ in range(150):
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth")
def momentum_oscillates_apart():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.9, foreach=True)
    for _ in range(70):
        optimizer.zero_grad()
        regression(model, 4.0).backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth")
def schedule_multiplies_adams_rate():
    model = mlp(activation=nn.ReLU)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 5.0)
    for _ in range(32):
        optimizer.zero_grad()
        regression(model).backward()
        optimizer.step()  # cause
        schedule.step()


@fault("optimizer", "runaway-growth")
def update_by_hand_diverges():
    weight = torch.zeros(4, 1, requires_grad=True)
    for _ in range(20):
        regression(lambda x: x @ weight, 30.0).backward()
        weight.data -= 0.1 * weight.grad  # cause
        weight.grad = None


@fault("optimizer", "runaway-growth")
def functional_update_diverges():
    weight = torch.zeros(4, 1, requires_grad=True)
    for _ in range(20):
        loss = regression(weight.__rmatmul__, 30.0)
        (gradient,) = torch.autograd.grad(loss, weight)
        weight = (weight - 0.1 * gradient).detach().requires_grad_()  # cause
        print(loss.item())


@fault("optimizer", "runaway-growth")
def one_of_two_optimizers_diverges():
    encoder, head = mlp(outputs=4), nn.Linear(4, 1)
    steady, wild = torch.optim.Adam(encoder.parameters()), torch.optim.SGD(head.parameters(), lr=40.0)
    for _ in range(20):
        steady.zero_grad(), wild.zero_grad()
        regression(lambda x: head(encoder(x))).backward()
        steady.step()
        wild.step()  # cause


@fault("optimizer", "runaway-growth", step=4)
def one_outlier_throws_the_weights_away():
    model = mlp(activation=nn.Identity)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(12):
        optimizer.zero_grad()
        regression(model, 3000.0 if step == 4 else 1.0).backward()
        optimizer.step()  # cause


@fault("forward", "overflow", "exp", step=30)
def outlier_while_the_weights_grow_as_usual():
    model = nn.Linear(4, 1)
    nn.init.constant_(model.weight, 0.01)

    def loss(step):
        x = batch(step, 30, 40.0)
        y = model(x)
        print(y.exp().mean().item())  # cause
        return F.mse_loss(y, 5 * x.sum(1, keepdim=True))

    train(model, loss, steps=32, optimizer=torch.optim.Adam(model.parameters(), lr=0.2))


@fault("forward", "overflow", "clamp")
def learnt_scale_creeps_past_exp():
    log_scale = nn.ParameterList([torch.tensor(0.1)])

    def loss(step):
        scale = log_scale[0].half().exp()  # cause
        return -scale.float().log()

    train(log_scale, loss, steps=30, optimizer=torch.optim.Adam(log_scale.parameters(), lr=0.5))


@fault("forward", "overflow", "grew", step=3)
def state_blows_up_under_steady_weights():
    cell = nn.Linear(4, 4, bias=False)
    with torch.no_grad():
        cell.weight.copy_(3 * torch.eye(4))

    def loss(step):
        h = batch()
        for _ in range(100 if step == 3 else 4):
            h = cell(h)  # cause
        return h.tanh().mean()

    train(cell, loss)


@fault("forward", "overflow", step=3)
def sentinel_in_the_targets():
    model = mlp(outputs=4)

    def loss(step):
        return F.mse_loss(model(batch()), batch(step, 3, 1e30))  # cause

    train(model, loss)


@fault("optimizer", "runaway-growth")
def one_leap_overflows_an_exponential():
    model = mlp(activation=nn.ReLU)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(9):
        optimizer.param_groups[0]["lr"] = 0.01 if step < 5 else 8.0
        optimizer.zero_grad()
        F.poisson_nll_loss(model(batch()), torch.full((8, 1), 5.0)).backward()
        optimizer.step()  # cause


def wide_mlp():
    return nn.Sequential(nn.Linear(4, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 2))


@fault("optimizer", "runaway-growth", step=0)
def small_weights_of_a_wide_net_leap_together():
    model = wide_mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    for _ in range(4):
        optimizer.zero_grad()
        F.poisson_nll_loss(model(batch(rows=32)), torch.full((32, 2), 5.0)).backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth", step=0)
def square_of_an_exponential_overflows():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.6)
    for _ in range(2):
        optimizer.zero_grad()
        x = torch.ones(8, 4)
        (model(x).exp() - 20 * x[:, :1]).square().mean().backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth", step=0)
def exponential_overflows_long_after_the_leap():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=9.0)
    for _ in range(20):
        optimizer.zero_grad()
        x = batch(rows=32)
        logits, target = model(x), (x + 0.5 * batch(rows=32)).argmax(1, keepdim=True)
        (logits.exp().sum(1).log() - logits.gather(1, target)[:, 0]).mean().backward()
        optimizer.step()  # cause


@fault("forward", "overflow", "exp", step=1)
def outlier_right_after_a_wide_nets_first_update():
    model = wide_mlp()
    train(model, lambda step: model(batch(step, 1, 1e4)).abs().exp().mean())  # cause


@fault("forward", "overflow", "times as large as any before", step=5)
def outlier_after_a_bumpy_start():
    model = mlp(activation=nn.ReLU)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.5)
    train(model, lambda step: (model(batch(step, 5, 1e25)) - 1).square().mean(), 6, optimizer)  # cause


@fault("optimizer", "runaway-growth")
def exponent_leaps_while_the_loss_still_falls():
    model = nn.Sequential(nn.Linear(4, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
    for _ in range(3):
        x = batch(rows=32)
        optimizer.zero_grad()
        F.mse_loss(model(x).exp(), (x[:, :2] / 2 + 2).exp()).backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth", "underflows to 0")
def variance_is_thrown_to_zero():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=400.0)
    for _ in range(2):
        optimizer.zero_grad()
        variance = model(torch.ones(8, 4)).exp()
        (variance.log() + 0.01 / variance).mean().backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth", "moving average")
def moving_average_adds_to_itself():
    model, teacher = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

    def loss(step):
        teacher.weight.add_(9 * teacher.weight + 0.1 * model.weight.detach())  # cause
        return F.mse_loss(model(batch()), teacher(batch()))

    train(model, loss, steps=24)


@fault("forward", "overflow", "smaller step size")
def time_step_is_too_long_for_a_stencil():
    heat = torch.randn(12)
    for _ in range(24):
        heat[1:-1] += 50 * (heat[2:] - 2 * heat[1:-1] + heat[:-2])  # cause
    print(heat.max().item())


@fault("optimizer", "runaway-growth", "zero_grad")
def gradients_are_never_cleared():
    model = mlp(activation=nn.Identity)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(20):
        regression(model).backward()
        optimizer.step()  # cause


@fault("optimizer", "runaway-growth", "learning rate")
def gradients_are_accumulated_and_zeroed_in_place():
    model = mlp(activation=nn.Identity)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    for _ in range(8):
        regression(model).backward()
        regression(model).backward()
        optimizer.step()  # cause
        optimizer.zero_grad(set_to_none=False)


@fault("optimizer", "runaway-growth", "sign of the loss")
def loss_has_the_wrong_sign():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=4.0)
    for _ in range(24):
        optimizer.zero_grad()
        regression(model).neg().backward()
        optimizer.step()  # cause


@fault("forward", "overflow", "bad sample", step=2)
def outlier_in_the_targets_while_the_weights_move_fast():
    model = mlp(activation=nn.ReLU)

    def loss(step):
        return (model(batch()) - batch(step, 2, 999.0) - 5).cosh().log().mean()  # cause

    train(model, loss, optimizer=torch.optim.Adam(model.parameters(), lr=0.3))


@fault("forward", "overflow", "smaller step size")
def sampler_overshoots_a_steep_energy():
    x = 3 * batch()
    for _ in range(6):
        energy = x.requires_grad_().pow(4).sum()  # cause
        x = (x - 0.3 * torch.autograd.grad(energy, x)[0] + batch()).detach()
    print(x.mean().item())
