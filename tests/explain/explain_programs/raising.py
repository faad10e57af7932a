"""Programs that end in an exception."""

import contextlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from explain_programs.kit import INF, allowed, batch, decoys, fault, mlp, train


@fault("forward", "shape-error", "8x5", step=2)
def batch_of_the_wrong_width():
    model = mlp()
    train(model, lambda step: model(batch(columns=5 if step == 2 else 4)).mean())  # cause


@fault("forward", "shape-error", "must match")
def wrong_width_inside_torchscript():
    @torch.jit.script
    def biased(x, bias):
        return x + bias

    biased(batch(), torch.ones(3))  # cause


@fault("forward", "dtype-error", "Double")
def doubles_from_numpy():
    x = torch.from_numpy(np.ones((8, 4)))
    mlp()(x)  # cause


@fault("forward", "device-error", "meta")
def operands_on_two_devices():
    decoys()
    torch.ones(3) + torch.ones(3, device="meta")  # cause


@fault("forward", "index-error")
def token_outside_the_vocabulary():
    with contextlib.suppress(RuntimeError):
        torch.ones(2) + torch.ones(3)
    nn.Embedding(5, 4)(torch.tensor([1, 5]))  # cause


@fault("forward", "allocation-error")
def allocation_fails():
    torch.ones(1 << 58)  # cause


@fault("forward", "overflow", "finfo", report="facebookresearch/fairseq#3575")
def mask_constant_does_not_fit():
    batch().half().masked_fill(allowed(), -1e8)  # cause


@fault("forward", "fully-masked-row", report="JIA-Lab-research/MGM#87")
def sampling_with_every_token_banned():
    for step in range(4):
        p = batch().masked_fill(~allowed(step, 2), -INF).softmax(1)  # cause
        torch.multinomial(p, 1)


@fault("forward", "log-of-negative", step=2, report="BayraktarLab/cell2location#384")
def distribution_rejects_its_mean():
    model = mlp()

    def loss(step):
        x = (batch(step, 2, -9.0) + 6).log()  # cause
        normal = torch.distributions.Normal(model(x), 1.0, validate_args=True)  # Compiling turns the default off.
        return -normal.log_prob(torch.zeros(8, 1)).mean()

    train(model, loss)


@fault("forward", "zero-over-zero", step=2)
def binary_cross_entropy_rejects_a_nan():
    model = mlp()

    def loss(step):
        x = batch(step, 2)
        x = x / x.abs().amax(1, keepdim=True)  # cause
        return F.binary_cross_entropy(model(x).sigmoid(), torch.ones(8, 1))

    train(model, loss)


@fault("forward", "singular-matrix", "identity")
def cholesky_of_a_singular_matrix():
    torch.linalg.cholesky(torch.ones(3, 3))  # cause


@fault("forward", "invalid-argument", "softplus")
def raw_output_is_a_scale():
    out = mlp(outputs=2)(batch())
    torch.distributions.Normal(out[:, 0], out[:, 1] - 1, validate_args=True)  # cause


@fault("forward", "invalid-argument", "exp has underflowed")
def scale_underflows():
    torch.distributions.Normal(0.0, batch(0, 0, -200.0).exp(), validate_args=True)  # cause


@fault("forward", "invalid-argument", "support")
def value_outside_the_support():
    torch.distributions.Gamma(2.0, 1.0, validate_args=True).log_prob(batch())  # cause


@fault("forward", "invalid-argument", "identity")
def covariance_of_too_few_samples():
    covariance = torch.ones(4, 4).mul(2)
    torch.distributions.MultivariateNormal(torch.zeros(4), covariance, validate_args=True)  # cause


@fault("forward", "outside-domain", "with_logits")
def logits_are_taken_for_probabilities():
    F.binary_cross_entropy(batch(), torch.ones(8, 4))  # cause


@fault("forward", "zero-over-zero")
def nan_is_cast_to_an_index():
    x = batch(0, 0).abs()
    x = x / x.amax(1, keepdim=True)  # cause
    nn.Embedding(10, 4)((x * 8).long() + 1)


@fault("forward", "outside-domain", "positive weight")
def sampling_from_a_row_of_zeros():
    torch.multinomial(batch(0, 0).abs(), 1)  # cause


@fault("forward", "shape-error", "squeeze(-1)", step=2)
def batch_of_one_is_squeezed_away():
    model = mlp()

    def loss(step):
        logits = model(batch(rows=3 - step)).squeeze()
        return F.binary_cross_entropy_with_logits(logits, torch.ones(3 - step))  # cause

    train(model, loss)


@fault("backward", "autograd-error", "detach")
def hidden_state_keeps_its_graph():
    cell, state = nn.GRUCell(4, 4), batch()
    for _ in range(2):
        state = cell(batch(), state)
        state.sum().backward()  # cause


@fault("forward", "autograd-error", "detach()")
def prediction_goes_to_numpy_with_its_graph():
    mlp()(batch()).numpy()  # cause


@fault("forward", "autograd-error", "which relu at")
def residual_is_added_in_place_among_harmless_writes():
    x = batch()
    hidden = nn.Linear(4, 4)(x).relu()
    hidden += x  # cause
    out = nn.Linear(4, 4)(hidden)
    out += hidden
    out = nn.Linear(4, 4)(out.relu_())
    out *= 2
    out.sum().backward()


@fault("optimizer", "autograd-error", "the optimizer overwrites 2.weight")
def step_between_two_backward_passes():
    critic = mlp()
    optimizer, scores = torch.optim.AdamW(critic.parameters()), critic(batch())
    scores.mean().backward(retain_graph=True)
    optimizer.step()  # cause
    scores.square().mean().backward()


@fault("forward", "autograd-error", "stack")
def states_are_written_into_one_tensor():
    cell, states = nn.Linear(4, 4), torch.zeros(4, 4)
    for time in range(1, 4):
        states[time] = cell(states[time - 1]).tanh()  # cause
    states.sum().backward()


@fault("forward", "autograd-error", "binary_cross_entropy")
def labels_are_refilled_before_the_backward_pass():
    model, target = mlp(), torch.ones(8, 1)
    real = F.binary_cross_entropy(model(batch()).sigmoid(), target)
    target.fill_(0)  # cause
    fake = F.binary_cross_entropy(model(batch()).sigmoid(), target)
    torch.autograd.grad(real + fake, list(model.parameters()))


@fault("forward", "autograd-error", "which tanh at")
def result_is_reshaped_in_place():
    hidden = mlp()(batch()).tanh()
    hidden.unsqueeze_(0)  # cause
    hidden.sum().backward()
