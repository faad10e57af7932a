"""Models to train. Each function returns a model, a function that computes its loss, and a number of steps."""

import torch
from torch import nn
from torch.nn import functional as F


def mlp():
    """Tiny tensors, so that the cost of each op is all there is."""
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    x, y = torch.randn(32, 64), torch.randint(10, (32,))
    return model, lambda: F.cross_entropy(model(x), y), 400


def cnn():
    """Large activations and little arithmetic for each byte, so that the summaries are the cost."""
    layers = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))
    x, y = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return model, lambda: F.cross_entropy(model(x), y), 25


def _gpt(width, length):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 4, "n_head": 4, "n_embd": width, "n_positions": length, "vocab_size": 1000}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager"))


def gpt_small():
    model, tokens = _gpt(128, 64), torch.randint(1000, (4, 64))
    return model, lambda: model(tokens, labels=tokens).loss, 25


def gpt_medium():
    model, tokens = _gpt(384, 128), torch.randint(1000, (8, 128))
    return model, lambda: model(tokens, labels=tokens).loss, 4


def gpt_bfloat16():
    model, compute_loss, steps = gpt_small()
    return model, torch.autocast("cpu", torch.bfloat16)(compute_loss), steps


def gpt_two_threads():
    return gpt_medium()


def recurrent():
    cell, x = nn.GRUCell(64, 128), torch.randn(40, 32, 64)

    def compute_loss():
        state = None
        for row in x:
            state = cell(row, state)
        return state.square().mean()

    return cell, compute_loss, 30


def vision_transformer():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 3, "intermediate_size": 768}
    model = ViTForImageClassification(ViTConfig(**sizes, image_size=64, patch_size=8, num_labels=10))
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(10, (8,))
    return model, lambda: model(images, labels=labels).loss, 10


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 128, "d_ff": 512, "d_kv": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 1000}
    model, tokens = (
        T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)),
        torch.randint(1000, (8, 48)),
    )
    return model, lambda: model(tokens, labels=tokens).loss, 10


def generation():
    """Its result needs no gradient, so there is no backward pass."""
    model, prompt = _gpt(128, 64).eval(), torch.randint(1, 1000, (2, 8))
    return model, lambda: model.generate(prompt, min_new_tokens=24, max_new_tokens=24, pad_token_id=0).sum(), 10


def stays_nan():
    model, compute_loss, _ = mlp()
    return model, lambda: compute_loss() * torch.nan, 1000


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        *(mlp, cnn, gpt_small, gpt_medium),
        *(recurrent, vision_transformer, t5, generation, gpt_bfloat16, gpt_two_threads, stays_nan),
    )
}
THREADS = {"gpt_two_threads": 2}  # The others have one.
