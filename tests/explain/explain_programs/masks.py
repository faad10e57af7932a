"""Faults in which an infinity that was written on purpose meets the wrong op."""

import copy
import io

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from explain_programs.kit import INF, allowed, batch, fault, labels, mlp, train


@fault("forward", "fully-masked-row", "row", step=3)
def softmax_of_an_empty_row():
    model = mlp(outputs=4)

    def loss(step):
        scores = model(batch()).masked_fill(~allowed(step, 3), -INF)
        weights = scores.softmax(-1)  # cause
        return (weights * batch()).mean()

    train(model, loss)


@fault("forward", "fully-masked-row", "mask", step=3)
def mask_made_with_log():
    model = mlp(outputs=4)

    def loss(step):
        scores = model(batch()) + allowed(step, 3).float().log()
        weights = scores.softmax(-1)  # cause
        return (weights * batch()).mean()

    train(model, loss)


@fault("forward", "overflow", "exp", step=3)
def overflow_beside_a_mask_made_with_log():
    model = mlp(outputs=4)

    def loss(step):
        bias = allowed().float().log()
        boost = batch(step, 3, 100.0)[:, :1].exp()  # cause
        scores = model(batch()) + bias
        scores[:, :1] += boost
        return (scores.softmax(-1) * batch()).mean()

    train(model, loss)


@fault("forward", "division-by-zero", step=4)
def temperature_anneals_to_zero():
    model = mlp(outputs=4)

    def loss(step):
        scores = model(batch()).masked_fill(~allowed(), -INF)
        sharpened = scores / (1 - step / 4)  # cause
        return F.cross_entropy(sharpened, labels())

    train(model, loss)


@fault("forward", "masked-entry-used", "target", step=2)
def target_is_masked():
    model = mlp(outputs=4)

    def loss(step):
        table = torch.zeros(16, 4).masked_fill(~allowed(rows=16), -INF)
        logits = model(batch()) + table[torch.arange(8)]
        return F.cross_entropy(logits, labels() + 3 * (step == 2))  # cause

    train(model, loss)


@fault("forward", "masked-entry-used", step=2)
def masked_action_is_gathered():
    model = mlp(outputs=4)

    def loss(step):
        logp = model(batch()).masked_fill(~allowed(), -INF).log_softmax(1)
        taken = logp.gather(1, labels()[:, None] + 3 * (step == 2))  # cause
        return -taken.mean()

    train(model, loss)


@fault("forward", "masked-entry-used", "smoothing", report="sooftware/kospeech#37")
def label_smoothing_over_masked_classes():
    model = mlp(outputs=4)

    def loss(step):
        logits = model(batch()).masked_fill(~allowed(), -INF)
        return F.cross_entropy(logits, labels(), label_smoothing=0.1)  # cause

    train(model, loss)


@fault("forward", "zero-times-inf")
def entropy_of_a_masked_policy():
    model = mlp(outputs=4)

    def loss(step):
        logp = model(batch()).masked_fill(~allowed(), -INF).log_softmax(1)
        terms = logp.exp() * logp  # cause
        return terms.sum(1).mean()

    train(model, loss)


@fault("backward", "zero-times-inf")
def entropy_masked_after_the_product():
    model = mlp(outputs=4)

    def loss(step):
        legal = allowed()
        logp = model(batch()).masked_fill(~legal, -INF).log_softmax(1)
        terms = logp.exp() * logp  # cause
        return torch.where(legal, terms, 0.0).sum(1).mean()

    train(model, loss)


@fault("forward", "zero-times-inf")
def distillation_with_masked_classes():
    student, teacher = mlp(outputs=4), mlp(outputs=4).requires_grad_(False)

    def loss(step):
        x, banned = batch(), ~allowed()
        target = teacher(x).masked_fill(banned, -INF).softmax(1)
        logp = student(x).masked_fill(banned, -INF).log_softmax(1)
        return F.kl_div(logp, target, reduction="batchmean")  # cause

    train(student, loss)


@fault("forward", "zero-times-inf", "where")
def mask_made_by_multiplying():
    model = mlp(outputs=4)

    def loss(step):
        bias = (1 - allowed().float()) * -INF  # cause
        return F.cross_entropy(model(batch()) + bias, labels())

    train(model, loss)


@fault("backward", "zero-times-inf")
def learnt_temperature_after_the_mask():
    temperature = nn.ParameterList([torch.ones(())])

    def loss(step):
        similarity = batch().masked_fill(~allowed(), -INF)
        logits = similarity / temperature[0]  # cause
        return F.cross_entropy(logits, labels())

    train(temperature, loss)


@fault("forward", "masked-entry-used", step=3)
def max_pooling_over_an_empty_sequence():
    model, head = mlp(outputs=4), nn.Linear(1, 3)

    def loss(step):
        tokens = model(batch()).masked_fill(~allowed(step, 3), -INF)
        pooled = tokens.amax(1, keepdim=True)  # cause
        logits = head(pooled)  # cause
        return F.cross_entropy(logits, labels())

    train(model, loss)


@fault("forward", "inf-minus-inf", step=3)
def softmax_by_hand_of_an_empty_row():
    model = mlp(outputs=4)

    def loss(step):
        scores = model(batch()).masked_fill(~allowed(step, 3), -INF)
        top = scores.amax(1, keepdim=True)
        weights = (scores - top).exp()  # cause
        return (weights / weights.sum(1, keepdim=True))[:, 0].mean()

    train(model, loss)


@fault("forward", "fully-masked-row", step=2)
def attention_over_padding_alone():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def loss(step):
        x = torch.randn(8, 4, 4)
        mixed, _ = attention(x, x, x, key_padding_mask=~allowed(step, 2))  # cause
        return mixed.square().mean()

    train(attention, loss)


@fault("backward", "fully-masked-row", step=2)
def empty_rows_zeroed_after_softmax():
    model = mlp(outputs=4)

    def loss(step):
        bias = torch.zeros(8, 4).masked_fill(~allowed(step, 2), -INF)
        weights = (model(batch()) + bias).softmax(1)  # cause
        return (weights.nan_to_num() * batch()).mean()

    train(model, loss)


@fault("optimizer", "inf-minus-inf", "weight decay")
def weight_decay_on_forbidden_transitions():
    transitions = nn.Parameter(torch.randn(4, 4).masked_fill(torch.eye(4, dtype=torch.bool), -INF))
    optimizer = torch.optim.SGD([transitions], lr=0.1, weight_decay=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        (batch()[:, None] + transitions).logsumexp(2).mean().backward()
        optimizer.step()  # cause


@fault("forward", "impossible-alignment", "zero_infinity", step=2, report="k2-fsa/icefall#135")
def ctc_target_longer_than_its_input():
    model = mlp(outputs=5)

    def loss(step):
        logp = model(torch.randn(6, 2, 4)).log_softmax(2)
        targets = torch.tensor([[1, 2, 3], [2, 3, 4]])
        return F.ctc_loss(logp, targets, [6, 2 if step == 2 else 6], [3, 3])  # cause

    train(model, loss)


@fault("backward", "fully-masked-row", "logsumexp")
def unreachable_state_in_a_table_of_log_probabilities():
    model = mlp(outputs=3)
    moves = torch.tensor([[0.9, 0.1, 0.0], [0.0, 0.9, 0.1], [0.0, 0.0, 1.0]]).log()
    start = torch.tensor([1.0, 0.0, 0.0]).log()

    def loss(step):
        paths = (start + model(batch()))[:, :, None] + moves
        reached = paths.logsumexp(1)  # cause
        return -reached[:, 0].mean()

    train(model, loss)


class BiasedAttention(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.scores = mlp(outputs=4)
        self.register_buffer("bias", bias)

    def forward(self, x, is_allowed):
        return (self.scores(x) + self.bias).masked_fill(~is_allowed, -INF)


def only_the_last_in_row_2(step):
    is_allowed = torch.ones(8, 4, dtype=torch.bool)
    is_allowed[2, :3] = step != 2
    return is_allowed


@fault("forward", "fully-masked-row", step=2)
def mask_in_a_copied_module():
    model = copy.deepcopy(BiasedAttention(torch.randn(4).masked_fill(torch.arange(4) == 3, -INF)))
    train(model, lambda step: model(batch(), only_the_last_in_row_2(step)).softmax(1)[:, 0].mean())  # cause


@fault("forward", "fully-masked-row", step=2)
def mask_from_a_checkpoint():
    file = io.BytesIO()
    torch.save(torch.tensor([0.0, 0.0, 0.0, -INF]), file)
    model = BiasedAttention(torch.load(io.BytesIO(file.getvalue())))
    train(model, lambda step: model(batch(), only_the_last_in_row_2(step)).softmax(1)[:, 0].mean())  # cause


@fault("forward", "fully-masked-row", step=2)
def mask_among_the_biases_of_a_table():
    model = BiasedAttention(torch.from_numpy(np.array([0.3, -0.2, 0.1, -INF], np.float32)))
    train(model, lambda step: model(batch(), only_the_last_in_row_2(step)).softmax(1)[:, 0].mean())  # cause


@fault("forward", "inf-minus-inf", "the mask is written at")
def mask_from_a_checkpoint_is_averaged():
    file = io.BytesIO()
    torch.save(torch.tensor([0.0, 0.0, 0.0, -INF]), file)
    mask = torch.load(io.BytesIO(file.getvalue()))
    average = mask.lerp(mask, 0.1)  # cause
    print(average.softmax(0).tolist())
