"""Programs that save, print or decide on values, with and without harm."""

import contextlib
import copy
import io
import pickle
from types import SimpleNamespace

import torch
from torch import nn

from explain_programs.kit import INF, NAN, batch, decoys, fault, healthy, labels, mlp


def save(*things):
    torch.save(things, io.BytesIO())


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


@fault("forward", "zero-over-zero")
def features_are_only_saved():
    decoys()
    x = batch(0, 0)
    x = x / x.norm(dim=1, keepdim=True)  # cause
    save({"features": [mlp()(x)]})


@fault("forward", "root-of-negative")
def statistics_are_pickled_inside_an_object():
    pickle.dumps(SimpleNamespace(scale=batch().sqrt()))  # cause


@fault("forward", "overflow")
def features_overflow_as_they_are_shrunk_for_saving():
    save((batch() * 1e6).half())  # cause


@healthy
def masks_markers_and_tables_are_saved():
    signal = torch.linspace(1, 0, 5)
    save(nn.Transformer.generate_square_subsequent_mask(4), batch(0, 0, NAN) * 2, torch.tensor(INF))
    save(batch().gt(0).float().log(), (1 - signal) / signal, torch.eye(2).to_sparse(), torch.empty(2, device="meta"))


@healthy
def scores_of_absent_classes_are_saved_beside_their_mean():
    union = torch.tensor([2.0, 0.0])
    overlap = union / union
    save(overlap * 100, overlap.nanmean())


@healthy
def optimizer_state_with_infinities_is_saved():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    (model(batch()).mean() * 1e22).backward()
    optimizer.step()
    save(model, optimizer.state_dict(), torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict())


@healthy
def nans_are_copied_and_only_the_rest_is_saved():
    ratios = torch.arange(3.0) / torch.arange(3.0)
    save(copy.copy(ratios)[1:], copy.deepcopy(ratios)[1:])


@healthy
def computed_infinities_are_replaced_by_written_ones():
    slope = torch.tensor([[0.0, 1.0, -1.0], [0.0, 0.0, 0.0]])
    distance, hit = 1 / slope, slope > 0
    print(torch.where(hit, distance, INF), torch.where(~hit, torch.full_like(distance, INF), distance).amin(1))
    print(distance.masked_fill(~hit, INF), torch.where(hit, slope / slope, NAN))
    distance[(slope == 0).any(1)] = INF
    print(distance)


@fault("forward", "division-by-zero")
def a_computed_infinity_is_chosen_beside_written_ones():
    slope = torch.tensor([0.0, 1.0, -1.0])
    distance = 1 / slope  # cause
    print(torch.where(slope >= 0, distance, INF))


@fault("forward", "zero-over-zero")
def accuracy_with_one_row_of_nan_scores():
    x = batch(0, 0)
    x = x / x.norm(dim=1, keepdim=True)  # cause
    print((mlp(outputs=3)(x).argmax(1) == labels()).float().mean().item())


@fault("forward", "zero-over-zero")
def one_nan_similarity_wins_every_search():
    queries, keys = batch(), batch(0, 0)
    similarity = queries @ keys.T / keys.norm(dim=1)  # cause
    print(similarity.topk(2).indices[:, 0].tolist())


@fault("forward", "log-of-negative")
def one_nan_probability_is_thresholded():
    x = torch.ones(8, 4).index_fill(0, torch.tensor(2), -1).log()  # cause
    print((mlp()(x).sigmoid() > 0.5).sum().item())


@healthy
def predictions_for_fully_masked_rows_are_masked_out():
    real = torch.arange(8) < 5
    weights = batch().masked_fill(~real[:, None], -INF).softmax(1)
    right = mlp(outputs=3)(weights).argmax(1) == labels()
    print((right & real).sum().item(), right[real].tolist())


@healthy
def just_the_spoiled_prediction_is_left_out():
    print(mlp(outputs=3)(unit(batch(0, 0))).argmax(1)[torch.arange(8) != 2].tolist())


@healthy
def padded_predictions_are_cut_to_their_lengths():
    x = torch.randn(2, 5, 4)
    x[1, 3:] = NAN
    print([row[:length].tolist() for row, length in zip(mlp(outputs=3)(x).argmax(-1), [5, 3], strict=True)])


@healthy
def a_comparison_picks_out_the_valid_depths():
    depth = batch(0, 0, NAN).abs().mean(1)
    valid = depth > 0
    print(valid.sum().item(), depth[valid].mean().item())


@healthy
def a_distributions_refusal_of_a_nan_is_caught():
    with contextlib.suppress(ValueError):
        torch.distributions.Normal(0, batch().sqrt())


@healthy
def a_moving_average_that_starts_with_markers_is_compared():
    prices = torch.arange(8.0)
    average = nn.functional.pad(prices, (2, 0), value=NAN).unfold(0, 3, 1).mean(1)
    print((average < prices).sum().item())


@healthy
def the_mean_of_maps_that_lack_the_same_places_is_saved():
    save(torch.stack([batch(0, 0, NAN), batch(0, 0, NAN)]).mean(0))


@fault("data", "bad-data")
def features_of_a_bad_sample_are_saved():
    x = torch.tensor([[1.0, NAN, 0.0, 0.0], [1.0, 2.0, 3.0, 4.0]])  # cause
    save(mlp()(x))


@fault("forward", "zero-over-zero")
def a_flat_heat_map_is_cast_to_bytes():
    heat = torch.zeros(4, 4)
    heat = heat / heat.max()  # cause
    (heat * 255).to(torch.uint8).numpy()


@fault("forward", "root-of-negative")
def some_pixels_are_cast_to_bytes():
    image = torch.linspace(-0.1, 1, 16).sqrt()  # cause
    image.mul(255).clamp(0, 255).to(torch.uint8).numpy()


@fault("forward", "zero-over-zero")
def a_nan_passes_through_a_deep_copy():
    shares = torch.arange(3.0) / torch.arange(3.0)  # cause
    print(copy.deepcopy({"shares": shares})["shares"].sum().item())


@healthy
def coordinates_without_a_depth_are_cast_and_masked():
    depth = torch.arange(4.0)
    columns = (2 * depth / depth).long().clamp(0, 3)
    print(torch.randn(4)[columns].masked_fill(depth == 0, 0).sum().item())


@healthy
def markers_are_cast_with_the_labels_and_left_out():
    classes = torch.tensor([1.0, NAN, 0.0])
    print(classes.long()[classes >= 0].tolist())


@fault("forward", "zero-over-zero")
def accuracy_of_rounded_probabilities():
    x = batch(0, 0)
    scores = mlp()(x / x.norm(dim=1, keepdim=True)).squeeze(1)  # cause
    print((scores.sigmoid().round() == labels()).float().mean().item())


@fault("forward", "zero-over-zero")
def accuracy_of_signs():
    x = batch(0, 0)
    scores = mlp()(x / x.norm(dim=1, keepdim=True)).squeeze(1)  # cause
    print((labels() + 1 == scores.sign()).float().mean().item())


@fault("forward", "zero-over-zero")
def pixels_are_written_into_an_image_of_bytes():
    canvas, tile = torch.zeros(4, 8, dtype=torch.uint8), torch.zeros(4, 4)
    canvas[:, :4] = 255 * tile / tile.max()  # cause
    canvas.numpy()


@healthy
def a_channel_of_zeros_is_rounded_and_repaired():
    weights = batch(0, 0)
    scales = weights.abs().amax(1, keepdim=True) / 127
    print(((weights / scales).round() * scales).nan_to_num().sum().item())
