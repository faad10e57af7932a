"""Faults in which a forward op is given a number outside its domain."""

import torch
import torch.nn.functional as F
from torch import nn

from explain_programs.kit import INF, allowed, batch, fault, labels, mlp, train


@fault("forward", "empty-mean", "ignored", step=3, report="pytorch/pytorch#116349")
def every_target_is_ignored():
    model = mlp(outputs=4)

    def loss(step):
        return F.cross_entropy(model(batch()), labels() - 100 * (step == 3))  # cause

    train(model, loss)


@fault("forward", "empty-mean", step=2)
def no_positives_in_the_batch():
    model = mlp(outputs=4)

    def loss(step):
        boxes, positive = model(batch()), torch.arange(8) < (step != 2) * 3
        regression = F.smooth_l1_loss(boxes[positive], batch()[positive])  # cause
        return boxes.square().mean() + regression

    train(model, loss)


@fault("forward", "log-of-zero", "log_softmax", step=2)
def log_of_softmax():
    model = nn.Linear(4, 4)

    def loss(step):
        p = model(batch(step, 2, 900.0)).softmax(1)
        logp = p.log()  # cause
        return -(F.one_hot(labels(), 4) * logp).sum(1).mean()

    train(model, loss)


@fault("forward", "log-of-zero", "rounds to 1", step=2)
def margin_too_small_for_float32():
    model = nn.Linear(4, 1)

    def loss(step):
        p = model(batch(step, 2, 900.0)).abs().sigmoid().clamp(1e-9, 1 - 1e-9)
        return -(1 - p).log().mean()  # cause

    train(model, loss)


@fault("forward", "zero-over-zero", "norm", step=3)
def unit_vector_of_padding():
    model = nn.Linear(4, 4, bias=False)

    def loss(step):
        z = model(batch(step, 3))
        z = z / z.norm(dim=1, keepdim=True)  # cause
        return F.cross_entropy(z @ z.T, torch.arange(8))

    train(model, loss)


@fault("forward", "zero-over-zero", "std")
def constant_column_is_standardised():
    table = torch.cat([batch(rows=40, columns=3), torch.ones(40, 1)], 1)
    table = (table - table.mean(0)) / table.std(0)  # cause
    model = mlp()
    train(model, lambda step: model(table[8 * step : 8 * step + 8]).square().mean())


@fault("forward", "root-of-negative", "round")
def distances_by_expanding_the_square():
    model = mlp(outputs=16)

    def loss(step):
        z = model(batch(rows=32)) * 10
        squares = z.square().sum(1)
        return (squares[:, None] + squares - 2 * z @ z.T).sqrt().mean()  # cause

    train(model, loss)


@fault("forward", "outside-domain", "acos", report="pytorch/pytorch#8069")
def cosine_rounds_above_one():
    model = mlp(outputs=16)

    def loss(step):
        z = F.normalize(model(batch(rows=32)))
        return (z @ z.T).acos().mean()  # cause

    train(model, loss)


@fault("forward", "power-of-negative")
def fractional_power_of_a_prediction():
    model = mlp()

    def loss(step):
        return (model(batch()) - 0.5).pow(1.5).mean()  # cause

    train(model, loss)


@fault("forward", "log-of-zero", "tanh", step=2)
def squashed_action_saturates():
    model = nn.Linear(4, 2)

    def loss(step):
        action = model(batch(step, 2, 300.0)).tanh()
        return torch.log(1 - action.pow(2)).mean()  # cause

    train(model, loss)


@fault("forward", "singular-matrix", step=2)
def log_determinant_of_a_singular_matrix():
    model = nn.Linear(4, 4, bias=False)

    def loss(step):
        z = model(batch(step, 2, rows=4))
        return -torch.logdet(z @ z.T + (step != 2) * torch.eye(4))  # cause

    train(model, loss)


@fault("forward", "division-by-zero", step=2)
def degree_of_an_isolated_node():
    model = mlp()

    def loss(step):
        edges = allowed(step, 2, columns=8).float()
        scale = edges.sum(1).pow(-0.5)  # cause
        return (scale[:, None] * edges * scale @ model(batch())).square().mean()

    train(model, loss)


@fault("forward", "zero-over-zero", step=3)
def only_a_printed_metric():
    model = mlp()

    def loss(step):
        y = model(batch())
        predicted = y > (50 if step == 3 else -50)
        print((predicted[:4].sum() / predicted.sum()).item())  # cause
        return y.square().mean()

    train(model, loss)


@fault("forward", "spread-of-one", step=2)
def batch_of_one_poisons_a_running_average():
    model = mlp()
    model.register_buffer("spread", torch.ones(4))

    def loss(step):
        x = batch(rows=1 if step == 2 else 8)
        variance = x.var(0)  # cause
        model.spread.lerp_(variance, 0.1)
        return model(x).square().mean()

    train(model, loss)


@fault("forward", "spread-of-one", "Python", step=2)
def nan_passes_through_a_python_number():
    model = mlp()

    def loss(step):
        rewards = torch.randn(1 if step == 2 else 8)
        spread = rewards.std().item()  # cause
        return model(batch()).mean() / (spread + 1e-8)

    train(model, loss)


@fault("forward", "zero-over-zero", "Python", step=2)
def nan_passes_through_a_python_list():
    model = mlp(outputs=4)

    def loss(step):
        counts = torch.tensor([3.0, 2, 1, step != 2])
        rates = (counts / counts).tolist()  # cause
        weights = torch.tensor([2 - rate for rate in rates])
        return (model(batch()) * weights).square().mean()

    train(model, loss)


@fault("forward", "log-of-negative", step=3)
def real_nan_beside_a_discarded_one():
    model = mlp(outputs=4)

    def loss(step):
        counts = allowed().float()
        rate = counts / counts
        prior = (batch(step, 3, -9.0) + 6).log()  # cause
        return (model(batch()) - torch.where(counts > 0, rate, prior)).square().mean()

    train(model, loss)


@fault("forward", "zero-over-zero", step=2)
def written_through_a_view():
    model = mlp()

    def loss(step):
        x = batch(step, 2)
        x[:, :2].div_(x[:, 2:].abs())  # cause
        return model(x.flatten().view(8, 4)).square().mean()

    train(model, loss)


@fault("optimizer", "zero-over-zero", "eps")
def adam_without_epsilon():
    embedding = nn.Embedding(6, 4)
    optimizer = torch.optim.Adam(embedding.parameters(), eps=0.0, foreach=True)
    for _ in range(2):
        embedding(labels()).square().mean().backward()
        optimizer.step()  # cause


@fault("optimizer", "zero-over-zero")
def own_optimizer_divides_by_a_zero_norm():
    class Lars(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                trust = parameter.norm() / parameter.grad.norm()  # cause
                parameter -= 0.01 * trust * parameter.grad

    model = mlp()
    nn.init.zeros_(model[0].bias)
    nn.init.zeros_(model[2].weight)
    train(model, lambda step: model(batch()).square().mean(), optimizer=Lars([model[0].bias], {}))


@fault("forward", "log-of-negative")
def lbfgs_steps_out_of_the_domain():
    rate = nn.Parameter(torch.tensor([3.0]))
    optimizer = torch.optim.LBFGS([rate], lr=1.0)

    def closure():
        optimizer.zero_grad()
        loss = (20 * rate - rate.log()).sum()  # cause
        loss.backward()
        return loss

    optimizer.step(closure)


@fault("forward", "log-of-negative", step=3)
def guard_skips_every_batch_from_some_step_on():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(20):
        loss = (model(batch()) + (5 if step < 3 else -5)).log().mean()  # cause
        if not torch.isfinite(loss):
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@fault("forward", "zero-over-zero", "weight_norm")
def weight_norm_of_a_zero_weight():
    layer = nn.Linear(4, 1)
    nn.init.zeros_(layer.weight)
    model = nn.utils.parametrizations.weight_norm(layer)
    train(model, lambda step: model(batch()).square().mean())  # cause


@fault("forward", "log-of-zero", "log_softmax")
def only_printed_scores():
    print(batch(0, 0, torch.tensor([0.0, 1.0, 2.0, 300.0])).softmax(1).log().tolist())  # cause


@fault("optimizer", "zero-over-zero", step=2)
def projection_after_the_step():
    atoms = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(atoms.parameters(), lr=0.01)
    for step in range(4):
        atoms(batch()).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            atoms.weight.copy_(F.softshrink(atoms.weight, 9.0 if step == 2 else 0.0))
            atoms.weight /= atoms.weight.norm(dim=0)  # cause


@fault("forward", "zero-over-zero", step=3)
def codebook_entry_loses_its_last_member():
    model = mlp(outputs=4)
    model.register_buffer("codes", torch.randn(2, 4))

    def loss(step):
        z = model(batch())
        members = F.one_hot(torch.arange(8) % (1 if step == 3 else 2), 2).float()
        centres = members.T @ z.detach() / members.sum(0)[:, None]  # cause
        model.codes = 0.9 * model.codes + 0.1 * centres
        return (z - model.codes[0]).square().mean()

    train(model, loss)


@fault("forward", "log-of-zero", step=2)
def gumbel_noise_from_a_uniform_zero():
    model = mlp(outputs=4)

    def loss(step):
        uniform = batch(step, 2).abs().clamp(max=0.9)
        inner = -uniform.log()  # cause
        noise = -inner.log()
        scores = (model(batch()) + noise).masked_fill(~allowed(), -INF)
        return scores.softmax(1)[:, 0].mean()

    train(model, loss)


@fault("forward", "empty-mean", step=4)
def only_in_a_validation_loss():
    model = mlp(outputs=4)

    def loss(step):
        with torch.no_grad():
            parts = [F.cross_entropy(model(batch()), labels() - 100 * (step == 4) * i) for i in range(2)]  # cause
            print(f"{torch.stack(parts).mean():.3f}")
        return model(batch()).square().mean()

    train(model, loss)


@fault("forward", "log-of-negative", "determinant")
def log_of_a_negative_determinant():
    flow = nn.ParameterList([torch.diag(torch.tensor([1.0, -1.0]))])
    train(flow, lambda step: -torch.logdet(flow[0]))  # cause


@fault("optimizer", "nan-argument", "learning rate")
def learning_rate_is_nan():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=INF * 0)
    model(batch()).sum().backward()
    optimizer.step()  # cause


@fault("forward", "outside-domain", "TanhTransform(cache_size=1)", report="pfnet/pfrl#13")
def transform_undoes_a_saturated_tanh():
    model, kinds = mlp(), torch.distributions

    def loss(step):
        normal = kinds.Normal(model(batch()) + 4 * step, 0.1, validate_args=False)
        squashed = kinds.TransformedDistribution(normal, kinds.TanhTransform(), validate_args=False)
        return squashed.log_prob(squashed.rsample()).mean()  # cause

    train(model, loss)


@fault("forward", "empty-mean", "ignored", step=2, report="huggingface/trl#5826")
def summed_loss_is_divided_by_a_count_of_no_targets():
    model = mlp(outputs=3)

    def loss(step):
        targets = torch.full((8,), -100 if step == 2 else 1)
        return F.cross_entropy(model(batch()), targets, reduction="sum") / targets.ne(-100).sum()  # cause

    train(model, loss)


@fault("forward", "zero-over-zero", "put a floor")
def weighted_variance_collapses():
    x = torch.tensor([0.0, 0.0, 50.0])
    weights = (-x * x).exp()
    variance = (weights * x * x).sum() / weights.sum()
    print((x * x / variance).sum().item())  # cause


@fault("forward", "zero-probability", "inside the support", step=2)
def action_on_the_edge_of_a_beta():
    model = mlp()

    def loss(step):
        policy = torch.distributions.Beta(model(batch()).exp() + 1, 2.0, validate_args=False)
        return -policy.log_prob(batch(step, 2, 99.0).sigmoid()).mean()  # cause

    train(model, loss)


@fault("forward", "zero-probability", "smooth the second")
def prior_rules_out_a_class():
    prior = torch.distributions.Categorical(torch.tensor([0.5, 0.5, 0.0, 0.0]))
    posterior = torch.distributions.Categorical(logits=batch())
    print(torch.distributions.kl_divergence(posterior, prior).mean())  # cause


@fault("forward", "singular-matrix", "`info`")
def failed_factorisation_goes_unchecked():
    factor, _ = torch.linalg.cholesky_ex(torch.tensor([[1.0, 2.0], [2.0, 1.0]]))  # cause
    print(factor.diagonal().log().sum().item())


@fault("optimizer", "division-by-zero", "Python number")
def bias_correction_counts_from_zero():
    class Momentum(torch.optim.Optimizer):
        def step(self, count=0):
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.1 * weight.grad / (1 - 0.9**count)  # cause

    model = mlp()
    train(model, lambda step: model(batch()).square().mean(), optimizer=Momentum(model.parameters(), {}))


@fault("forward", "log-of-negative", "log_target=True")
def teacher_gives_log_probabilities():
    print(F.kl_div(batch().log_softmax(1), batch().log_softmax(1), reduction="batchmean").item())  # cause


@fault("forward", "zero-over-zero", "standard deviation")
def accuracy_of_scores_that_are_all_nan():
    x = F.pad(batch(columns=3), (0, 1))
    x = (x - x.mean(0)) / x.std(0)  # cause
    print((mlp(outputs=3)(x).argmax(1) == labels()).sum().item())
