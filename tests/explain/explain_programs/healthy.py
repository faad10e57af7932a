"""Healthy programs that are full of NaNs and infinities."""

import contextlib
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from explain_programs.kit import INF, NAN, allowed, batch, healthy, labels, mlp, train


@healthy
def padded_attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    causal = nn.Transformer.generate_square_subsequent_mask(4)

    def loss(step):
        padding = torch.zeros(8, 4).masked_fill(~allowed(), -INF)
        return layer(torch.randn(8, 4, 4), causal, padding)[..., 0].mean()

    train(layer, loss, steps=3)


@healthy
def fused_attention_with_an_empty_row():
    model = nn.Linear(4, 4)

    def loss(step):
        q = model(batch())[None, None]
        return F.scaled_dot_product_attention(q, q, q, allowed(step, 2, columns=8)).mean()

    train(model, loss)


@healthy
def buffers_hold_masks_that_were_computed():
    model = mlp(outputs=4)
    model.register_buffer("by_log", allowed().float().log())
    model.register_buffer("by_cast", (~allowed() * -1e9).half())
    model.register_buffer("by_sum", ~allowed() * -3e38 + ~allowed() * -3e38)
    train(model, lambda step: F.cross_entropy(model(batch()) + model.by_log + model.by_cast + model.by_sum, labels()))
    print(model.by_log)


def train_transitions(initial, **options):
    transitions = nn.ParameterList([initial])
    optimizer = torch.optim.AdamW(transitions.parameters(), **options)
    train(transitions, lambda step: (batch()[:, None] + transitions[0]).logsumexp(2).mean(), optimizer=optimizer)
    print(transitions[0])


@healthy
def forbidden_transitions_in_a_parameter():
    train_transitions(torch.randn(4, 4).fill_diagonal_(-INF), foreach=True)


@healthy
def forbidden_transitions_from_a_list_with_fused_adam():
    train_transitions(torch.tensor([[0.5, -INF, 1.0, 2.0]] * 4), fused=True)


@healthy
def forbidden_transitions_as_log_probabilities():
    train_transitions((1 - torch.eye(4)).div(3).log())


@healthy
def beam_search():
    model, scores = mlp(outputs=4), torch.tensor([0.0, -INF, -INF, -INF, -INF, -INF])
    with torch.no_grad():
        for _ in range(3):
            logp = model(batch(rows=6)).masked_fill(~allowed(rows=6), -INF).log_softmax(1)
            scores, _ = (scores[:, None] + logp).flatten().topk(6)
            print(scores.tolist(), (scores / 2**0.7).round(decimals=2), logp.sum(0), scores[-1].item())


@healthy
def nucleus_sampling():
    for _ in range(3):
        logits, _ = batch().sort(descending=True)
        logits[:, 1:][logits.softmax(1).cumsum(1)[:, :-1] > 0.7] = -INF
        print(torch.distributions.Categorical(logits=logits / 0.8).entropy(), torch.multinomial(logits.softmax(1), 1))


@healthy
def min_max_observers():
    model = mlp()
    model.register_buffer("low", torch.tensor(INF))
    model.register_buffer("high", torch.full((4,), -INF))

    def loss(step):
        x = batch()
        y = model(x)
        print(model.low.item(), model.high.tolist())
        if step:
            model.low.copy_(torch.min(model.low, x.min()))
            model.high = torch.maximum(model.high, x.amax(0))
        return y.square().mean()

    train(model, loss)


@healthy
def missing_targets_dropped_first():
    model = mlp(outputs=4)

    def loss(step):
        y = batch().masked_fill(~allowed(), NAN)
        y = (y - y.nanmean()) / 2
        print(y[0], y.repeat_interleave(2, 0).numpy(), F.l1_loss(batch(), y, reduction="none"))
        return F.mse_loss(model(batch())[~y.isnan()], y[~y.isnan()])

    train(model, loss)


@healthy
def guard_skips_a_bad_batch():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(6):
        loss = model((batch(step, 2, -9.0) + 6).log()).square().mean()
        if not torch.isfinite(loss):
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())


@healthy
def bad_gradients_are_zeroed():
    model = nn.Linear(4, 4, bias=False)
    model.weight.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
    train(model, lambda step: model(batch(step, 2)).square().sum(1).sqrt().mean())


@healthy
def norms_and_distances_at_zero():
    model = nn.Linear(4, 4, bias=False)

    def loss(step):
        z = model(batch(step, 2))
        return z.norm(dim=1).mean() + torch.cdist(z, z).mean() + z.std(1).mean() + z.abs().pow(2.0).mean()

    train(model, loss)


@healthy
def isolated_nodes_are_zeroed():
    model = mlp()

    def loss(step):
        edges = allowed(step, 2, columns=8).float()
        scale = edges.sum(1).pow(-0.5)
        scale[scale.isinf()] = 0
        return (scale[:, None] * edges @ model(batch())).square().mean()

    train(model, loss)


@healthy
def ctc_with_zero_infinity():
    model = mlp(outputs=5)

    def loss(step):
        logp = model(torch.randn(6, 2, 4)).log_softmax(2)
        return F.ctc_loss(logp, torch.tensor([[1, 2, 3], [2, 3, 4]]), [6, 2], [3, 3], zero_infinity=True)

    train(model, loss)


@healthy
def scaler_starts_far_too_high():
    model = mlp()
    train(
        model, lambda step: model(batch()).square().mean(), 32, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**40)
    )


@healthy
def scaler_with_a_logged_gradient_norm():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)
    for micro in range(24):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(batch()), torch.ones(8, 1))
        scaler.scale(loss).backward()
        if micro % 2:
            scaler.unscale_(optimizer)
            print(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@healthy
def loss_scaling_by_hand():
    model, scale = mlp(), 2.0**20
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(10):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(batch()), torch.ones(8, 1))
        (loss * scale).backward()
        if math.isfinite(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()):
            optimizer.step()
        else:
            scale /= 2


@healthy
def replay_buffer_from_empty_memory():
    torch.use_deterministic_algorithms(True)
    try:
        model = mlp()
        model.register_buffer("memory", torch.empty(64, 4))

        def loss(step):
            model.memory[8 * step : 8 * step + 8] = batch()
            return model(model.memory[torch.randint(8 * step + 8, (8,))]).square().mean()

        train(model, loss)
    finally:
        torch.use_deterministic_algorithms(False)


@healthy
def absent_classes_averaged_in_numpy():
    overlap, union = torch.tensor([3.0, 0.0]), torch.tensor([4.0, 0.0])
    print(np.nanmean((overlap / union).numpy()))


@healthy
def hardest_negatives():
    model = mlp(outputs=4)

    def loss(step):
        z = model(batch())
        distances = torch.cdist(z, z).masked_fill(torch.eye(8, dtype=torch.bool), INF)
        return (1 - distances.amin(1)).clamp(0, INF).mean() + z.norm(INF)

    train(model, loss)


@healthy
def shortest_paths():
    lengths = torch.rand(4, 4).masked_fill(~allowed(rows=4), INF)
    for _ in range(2):
        lengths = torch.minimum(lengths, (lengths[:, :, None] + lengths).amin(1))
    print(lengths, lengths.max().item())


@healthy
def errors_that_are_caught():
    with contextlib.suppress(RuntimeError):
        torch.ones(2, 3) @ torch.ones(2, 3)
    with contextlib.suppress(RuntimeError):
        torch.linalg.cholesky(torch.ones(3, 3))
    print(torch.linalg.cholesky(torch.ones(3, 3) + torch.eye(3)))


@healthy
def scaler_finds_its_range_through_masked_attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def loss(step):
        logits = layer(torch.randn(8, 4, 4), src_key_padding_mask=~allowed())[:, 0]
        return F.cross_entropy(logits.masked_fill(~allowed(), -INF), labels())

    train(layer, loss, 16, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**28, growth_interval=2))


@healthy
def scaler_skips_the_odd_bad_gradient():
    model = nn.Linear(4, 4, bias=False)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3)
    train(model, lambda step: model(batch(step % 4, 3)).float().square().sum(1).sqrt().mean(), 36, scaler=scaler)


@healthy
def history_is_filled_as_the_run_goes():
    history = torch.full((6,), NAN)
    for step in range(4):
        history[step] = batch().square().mean()
        print(history[: step + 1].mean().item(), history.nanmedian().item(), history.nanquantile(0.5).item(), history)


@healthy
def absent_classes_are_kept_for_a_later_nanmean():
    def recall(hits):
        return (hits / hits).numpy()

    per_class, per_batch = torch.arange(3.0), []
    scores = recall(per_class)
    for hits in per_class:
        per_batch.append((hits / hits).item())
    print(np.nanmean(scores), np.nanmean(per_batch))


@healthy
def predictions_for_padding_are_dropped():
    x = batch(0, 0, NAN)
    print(mlp(outputs=3)(x).argmax(1)[:2].tolist())
