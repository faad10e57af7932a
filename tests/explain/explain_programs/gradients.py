"""Faults in which the forward pass looks fine and a gradient does not."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from explain_programs.kit import batch, decoys, fault, labels, mlp, train


@fault("backward", "root-of-negative", "discards", report="pytorch/pytorch#187297")
def where_hides_sqrt():
    model = mlp()

    def loss(step):
        y = model(batch())
        root = y.sqrt()  # cause
        return torch.where(y > 0, root, y).mean()

    train(model, loss)


@fault("backward", "infinite-gradient", "log", step=3, report="pytorch/pytorch#108618")
def where_hides_log():
    model = nn.Linear(4, 3, bias=False)

    def loss(step):
        energy = model(batch(step, 3)).square()
        level = energy.log2()  # cause
        return torch.where(energy > 0, level, 0.0).mean()

    train(model, loss)


@fault("backward", "infinite-gradient", "divisor", step=2, report="pytorch/pytorch#52248")
def where_hides_division():
    model = mlp(outputs=4)

    def loss(step):
        weight = batch(step, 2).abs()
        ratio = model(batch()) / weight  # cause
        return torch.where(weight > 0, ratio, 0.0).tanh().mean()

    train(model, loss)


@fault("backward", "overflow", "exp", step=3, report="pytorch/pytorch#156212")
def where_hides_exp():
    gain = nn.ParameterList([torch.ones(4)])

    def loss(step):
        x = gain[0] * batch(step, 3, 200.0)
        curve = x.exp() - 1  # cause
        return torch.where(x > 0, x, curve).mean()

    train(gain, loss)


@fault("backward", "root-of-negative", "discards", report="pytorch/pytorch#36923")
def discarded_root_feeds_another_parameter():
    model, gain = mlp(), nn.Parameter(torch.ones(1))

    def loss(step):
        y = model(batch())
        root = y.sqrt()  # cause
        scaled = root * gain
        return scaled[y > 0].sum()

    train(model, loss, optimizer=torch.optim.SGD([gain, *model.parameters()], lr=0.01))


@fault("backward", "overflow", "sigmoid", step=2)
def sigmoid_by_hand():
    gain = nn.ParameterList([torch.ones(4)])

    def loss(step):
        odds = torch.exp(-gain[0] * batch(step, 2, -150.0))  # cause
        return (1 / (1 + odds)).mean()

    train(gain, loss)


@fault("backward", "infinite-gradient", "acos", step=3, report="pytorch/pytorch#61810")
def angle_between_equal_vectors():
    model = mlp(outputs=4)

    def loss(step):
        a = model(batch()) * torch.tensor([1.0, step != 3, step != 3, step != 3])
        cosine = F.cosine_similarity(a, torch.eye(4)[:1]).clamp(-1, 1)
        return cosine.acos().mean()  # cause

    train(model, loss)


@fault("backward", "infinite-gradient", "sqrt", step=2, report="ronghuaiyang/arcface-pytorch#91")
def sine_from_cosine():
    model = nn.Linear(4, 4)

    def loss(step):
        cosine = model(batch(step, 2, 500.0)).tanh()
        sine = (1 - cosine.pow(2)).sqrt()  # cause
        return F.cross_entropy(8 * (0.9 * cosine - 0.4 * sine), labels())

    train(model, loss)


@fault("backward", "infinite-gradient", "atan2", step=2, report="pytorch/pytorch#98276")
def phase_of_near_silence():
    model = nn.Linear(4, 2, bias=False)

    def loss(step):
        real, imaginary = model(batch(step, 2, 1e-21)).unbind(1)
        return torch.atan2(imaginary, real).square().mean()  # cause

    train(model, loss)


@fault("backward", "infinite-gradient", "sqrt", step=3)
def deviation_of_a_constant_row():
    model = nn.Linear(4, 4, bias=False)

    def loss(step):
        h = model(batch(step, 3))
        deviation = h.var(1, keepdim=True).sqrt()  # cause
        return (h / (deviation + 1e-5)).square().mean()

    train(model, loss)


@fault("backward", "infinite-gradient", "eigenvalues")
def repeated_eigenvalues():
    scale = nn.ParameterList([torch.ones(3)])

    def loss(step):
        _, vectors = torch.linalg.eigh(torch.diag(scale[0]))  # cause
        return (vectors @ torch.randn(3)).square().sum()

    train(scale, loss)


@fault("backward", "infinite-gradient", "singular values", step=2, report="KinglittleQ/torch-batch-svd#5")
def singular_vectors_of_a_blank_sample():
    model = nn.Linear(4, 9, bias=False)

    def loss(step):
        u, _, v = torch.linalg.svd(model(batch(step, 2)).view(8, 3, 3))  # cause
        return (u @ v - torch.eye(3)).square().mean()

    train(model, loss, steps=3)


@fault("backward", "infinite-gradient", "base", step=2)
def focal_weight_with_small_gamma():
    model = nn.Linear(4, 1)

    def loss(step):
        logits = model(batch(step, 2, 1e4)).abs()
        weight = (1 - logits.sigmoid()) ** 0.5  # cause
        return -(weight * F.logsigmoid(logits)).mean()

    train(model, loss)


@fault("backward", "infinite-gradient", "sqrt")
def gradient_penalty_of_a_dead_critic():
    critic = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    nn.init.constant_(critic[0].bias, -1.5)

    def loss(step):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        length = slope.square().sum(1).sqrt()  # cause
        return (length - 1).square().mean()

    train(critic, loss)


@fault("backward", "infinite-gradient", "sqrt", step=2)
def inside_a_checkpointed_block():
    model = nn.Linear(4, 4, bias=False)

    def block(x):
        return model(x).square().sum(1).sqrt()  # cause

    train(model, lambda step: checkpoint(block, batch(step, 2), use_reentrant=False).mean())


@fault("backward", "infinite-gradient", "sqrt", step=2)
def inside_a_reentrant_checkpoint():
    model = nn.Linear(4, 4, bias=False)

    def block(x):
        return model(x).square().sum(1).sqrt()  # cause

    train(model, lambda step: checkpoint(block, batch(step, 2).requires_grad_(), use_reentrant=True).mean())


@fault("backward", "zero-over-zero", step=2)
def hook_normalises_a_zero_gradient():
    model = mlp(outputs=4)

    def normalise(gradient):
        return gradient / gradient.norm(dim=1, keepdim=True)  # cause

    def loss(step):
        h = model(batch())
        h.register_hook(normalise)
        return (h * batch(step, 2)).sum()

    train(model, loss)


@fault("backward", "infinite-gradient", "sqrt", step=1)
def one_bad_micro_batch():
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    for micro in range(9):
        decoys()
        length = model(batch(micro, 4)).square().sum(1).sqrt()  # cause
        (length.mean() / 3).backward()
        if micro % 3 == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()


@fault("backward", "infinite-gradient", "sqrt", step=2)
def update_by_hand_takes_a_bad_gradient():
    weight = torch.randn(4, 4, requires_grad=True)
    for step in range(5):
        decoys()
        (batch(step, 2) @ weight).square().sum(1).sqrt().mean().backward()  # cause
        with torch.no_grad():
            weight -= 0.1 * weight.grad
            weight.grad.zero_()


@fault("backward", "infinite-gradient", "sqrt", step=2)
def in_place_root_of_a_view():
    model = nn.Linear(4, 4, bias=False)

    def loss(step):
        boxes = model(batch(step, 2)).square().clone()
        boxes[:, 2:].sqrt_()  # cause
        return boxes.mean()

    train(model, loss, optimizer=torch.optim.AdamW(model.parameters(), fused=True))


@fault("backward", "overflow")
def gradient_explodes_through_time():
    state = nn.ParameterList([torch.zeros(4)])

    def loss(step):
        h = state[0]
        for _ in range(50):
            h = torch.tanh(8 * h)  # cause
        return (h - 1).square().sum()

    train(state, loss, steps=2)


@fault("optimizer", "zero-over-zero", step=2)
def gradients_normalised_by_hand():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        (model(batch()) + (-50 if step == 2 else 5)).relu().mean().backward()
        for parameter in model.parameters():
            parameter.grad /= parameter.grad.norm()  # cause
        optimizer.step()


@fault("backward", "infinite-gradient", step=2)
def soft_targets_that_are_learnt_reach_zero():
    teacher = nn.Linear(4, 4)

    def loss(step):
        target = teacher(batch(step, 2, 900.0)).softmax(1)
        return F.kl_div(batch().log_softmax(1), target, reduction="batchmean")  # cause

    train(teacher, loss)


@fault("backward", "overflow", step=1)
def second_derivative_of_a_safe_first_one():
    gain = nn.ParameterList([torch.ones(4)])

    def loss(step):
        x = batch(step, 1, 1e-15).requires_grad_()
        length = (gain[0] * x).square().sum(1).sqrt()  # cause
        (force,) = torch.autograd.grad(length.sum(), x, create_graph=True)
        return (force * 1e12 - 1).square().sum()

    train(gain, loss)


@fault("backward", "power-of-negative", "outside the domain of pow", step=2)
def clamp_comes_after_the_power():
    gain = nn.ParameterList([torch.ones(4)])

    def loss(step):
        x = gain[0] * (batch(step, 2, -9.0) + 6)
        curve = x**0.45  # cause
        return curve.nan_to_num().clamp(0, 9).mean()

    train(gain, loss)


@fault("backward", "infinite-gradient", "add it under the root", step=2)
def magnitude_of_silence():
    model = nn.Linear(4, 2, bias=False)

    def loss(step):
        real, imaginary = model(batch(step, 2)).unbind(1)
        return (real**2 + imaginary**2).sqrt().mean()  # cause

    train(model, loss)


@fault("backward", "infinite-gradient", "second derivative of norm")
def laplacian_of_a_radius_at_the_origin():
    points = batch(0, 0).requires_grad_()
    radius = points.norm(dim=1)  # cause
    (slope,) = torch.autograd.grad(radius.sin().sum(), points, create_graph=True)
    print(torch.autograd.grad(slope[:, 0].sum(), points)[0].mean().item())


@fault("backward", "infinite-gradient", "exactly -1", step=0)
def log1p_at_its_pole_is_left_out():
    model = nn.ParameterList([torch.tensor([0.2, 1.0, 0.5])])
    train(model, lambda step: torch.log1p(-model[0])[::2].sum())  # cause
