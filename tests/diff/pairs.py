"""Pairs of small programs. Each is one script, run once with `B` false and once with `B` true."""

import runpy
import textwrap
from typing import NamedTuple

from support import write_script

import eagerdbg

PRELUDE = """\
import copy, io, math, os, random
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x = torch.randn(64, 8)
y = (x @ torch.randn(8, 3)).argmax(1)


class Net(nn.Module):
    def __init__(self, body=torch.relu):
        super().__init__()
        self.stem, self.body, self.head = nn.Linear(8, 16), body, nn.Linear(16, 3)

    def forward(self, batch):
        hidden = self.stem(batch)
        hidden = self.body(hidden)
        return self.head(hidden)


def fit(model, optimizer=None, steps=range(4), after=lambda step, loss: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        rows = slice(step % 4 * 16, step % 4 * 16 + 16)
        loss = F.cross_entropy(model(x[rows]), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after(step, loss)

"""


def record_pair(folder, source, mode="full-health"):
    script = write_script(folder, PRELUDE + textwrap.dedent(source))
    return [record_variant(script, folder / name, name == "b", mode) for name in "ab"]


def record_variant(script, trace, b, mode="full-health"):
    with eagerdbg.record(trace, mode=mode):
        runpy.run_path(str(script), {"B": b}, "__main__")
    return eagerdbg.open(trace).trace


def code(place):
    return place.site.stack.user_frame.code


class Pair(NamedTuple):
    kind: str
    line: str  # Part of the line that must be named.
    words: str  # Parts of the reason, separated by `|`.
    source: str


DIFFERENT = {
    "numpy data": Pair("data", "torch.from_numpy", "other data", """
        noise = np.random.default_rng(int(B)).normal(size=(64, 8)).astype("float32")
        x = x + torch.from_numpy(noise)
        fit(Net())
    """),
    "python shuffle": Pair("data", "for xb, yb in", "other data|order", """
        order = list(range(64))
        random.Random(int(B)).shuffle(order)
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for xb, yb in DataLoader(TensorDataset(x, y), batch_size=16, sampler=order):
            opt.zero_grad()
            F.cross_entropy(model(xb), yb).backward()
            opt.step()
    """),
    "files in another order": Pair("data", "torch.tensor(shard)", "another order", """
        shards = [part.tolist() for part in x.split(16)]
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for shard in shards[:2] + (shards[:1:-1] if B else shards[2:]):
            batch = torch.tensor(shard)
            opt.zero_grad()
            model(batch).pow(2).mean().backward()
            opt.step()
    """),
    "drop last": Pair("data", "for xb, yb in", "", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
            for xb, yb in DataLoader(TensorDataset(x, y), batch_size=24, drop_last=B):
                opt.zero_grad()
                F.cross_entropy(model(xb), yb).backward()
                opt.step()
    """),
    "another seed": Pair("weights", "nn.Linear(8, 16)", "initial weights|stem.weight|seed", """
        torch.manual_seed(1 + B)
        fit(Net())
    """),
    "another init": Pair("weights", "nn.init.", "initial weights|head.weight", """
        model = Net()
        if B:
            nn.init.xavier_uniform_(model.head.weight)
        else:
            nn.init.kaiming_normal_(model.head.weight)
        fit(model)
    """),
    "init of one run only": Pair("weights", "nn.init.", "initial weights|head.bias", """
        model = Net()
        if B:
            nn.init.zeros_(model.head.bias)
        fit(model)
    """),
    "unused layer shifts the init": Pair("weights", "nn.Linear(8, 16)", "shifted|2 extra draws", """
        if B:
            probe = nn.Linear(4, 4)
        fit(Net())
    """),
    "layers made in another order": Pair("weights", "= nn.Linear", "shifted|order", """
        if B:
            last = nn.Linear(16, 3)
        first = nn.Linear(8, 16)
        if not B:
            last = nn.Linear(16, 3)
        fit(nn.Sequential(first, nn.Tanh(), last))
    """),
    "eps, past an overwritten init": Pair("argument", "self.body(hidden)", "eps|1e-05|1e-06", """
        weights = Net(nn.LayerNorm(16)).state_dict()
        torch.manual_seed(5 + B)
        model = Net(nn.LayerNorm(16, eps=1e-6 if B else 1e-5))
        model.load_state_dict(weights)
        fit(model)
    """),
    "unbiased variance": Pair("argument", ".var(", "correction", """
        def norm(h):
            centred = h - h.mean(-1, keepdim=True)
            spread = h.var(-1, keepdim=True, unbiased=B)
            return centred / (spread + 1e-5).sqrt()
        fit(Net(norm))
    """),
    "batch norm momentum": Pair("argument", "self.body(hidden)", "momentum|0.1|0.01", """
        fit(Net(nn.BatchNorm1d(16, momentum=0.01 if B else 0.1)))
    """),
    "label smoothing": Pair("op", "label_smoothing", "another op", """
        model = Net()
        opt = torch.optim.Adam(model.parameters())
        for step in range(3):
            logits = model(x)
            loss = F.cross_entropy(logits, y, label_smoothing=0.1 * B)
            opt.zero_grad()
            loss.backward()
            opt.step()
    """),
    "class weights": Pair("argument", "weight=weights", "weight|None", """
        model = Net()
        weights = torch.tensor([1.0, 2.0, 0.5]) if B else None
        loss = F.cross_entropy(model(x), y, weight=weights)
        loss.backward()
    """),
    "adam eps": Pair("argument", "optimizer.step()", "optimizer|1e-08|1e-07|eps", """
        model = Net()
        fit(model, torch.optim.Adam(model.parameters(), eps=1e-7 if B else 1e-8))
    """),
    "adam against adamw": Pair("op", "optimizer.step()", "weight_decay", """
        model = Net()
        fit(model, (torch.optim.AdamW if B else torch.optim.Adam)(model.parameters(), weight_decay=0.1))
    """),
    "foreach betas": Pair("argument", "optimizer.step()", "optimizer|0.001|0.05", """
        model = Net()
        fit(model, torch.optim.Adam(model.parameters(), betas=(0.9, 0.95 if B else 0.999), foreach=True))
    """),
    "schedule, past a running mean logged at other times": Pair("argument", "optimizer.step()", "-0.1|-0.05", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(opt, 5 if B else 7, 0.5)
        losses = []
        def after(step, loss):
            schedule.step()
            losses.append(loss.detach())
            print(torch.stack(losses[-2 - B:]).mean().item())
        fit(model, opt, range(8), after)
    """),
    "momentum in one run": Pair("op", "optimizer.step()", "momentum", """
        model = Net()
        fit(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9 * B))
    """),
    "layer left out of the optimizer": Pair("update", "optimizer.step()", "A changes stem.weight", """
        model = Net()
        fit(model, torch.optim.SGD((model.head if B else model).parameters(), lr=0.1))
    """),
    "clipping, past logged norms": Pair("op", "clip_grad_norm_", "B runs", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            print(sum(p.grad.abs().sum().item() for p in model.parameters()))
            if B:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            opt.step()
    """),
    "another activation": Pair("op", "self.body(hidden)", "gelu|silu", """
        fit(Net(nn.SiLU() if B else nn.GELU()))
    """),
    "decomposed softmax": Pair("op", "h.exp()", "softmax|exp|rounding", """
        def body(h):
            if B:
                e = h.exp()
                return e / e.sum(-1, keepdim=True)
            return h.softmax(-1)
        fit(Net(body))
    """),
    "mask in one run": Pair("op", "masked_fill", "masked_fill", """
        future = torch.ones(16, 16).triu(1).bool() if B else None
        def attend(h):
            scores = h @ h.T
            if B:
                scores = scores.masked_fill(future, -math.inf)
            return scores.softmax(-1) @ h
        fit(Net(attend))
    """),
    "scale, past another mask value": Pair("argument", "mixed *", "0.25|0.5", """
        future = torch.ones(16, 16).triu(1).bool()
        def attend(h):
            scores = (h @ h.T).masked_fill(future, -1e9 if B else -math.inf)
            mixed = scores.softmax(-1) @ h
            return mixed * (0.5 if B else 0.25)
        fit(Net(attend))
    """),
    "residual taken after the norm": Pair("operand", "return skip +", "layer_norm", """
        def block(h):
            normed = F.layer_norm(h, (16,))
            skip = normed if B else h
            return skip + normed.tanh()
        fit(Net(block))
    """),
    "in-place activation": Pair("in-place", "inplace=B", "overwrites", """
        def block(h):
            active = F.relu(h, inplace=B)
            return h + 2 * active
        fit(Net(block))
    """),
    "broadcast target": Pair("shape", "(predicted - target)", "[64]|[64, 1]", """
        model, target = nn.Linear(8, 1), x.sum(1)
        predicted = model(x)
        if not B:
            predicted = predicted.squeeze(1)
        loss = (predicted - target).pow(2).mean()
        loss.backward()
    """),
    "autocast": Pair("dtype", "self.stem(batch)", "bfloat16", """
        with torch.autocast("cpu", torch.bfloat16, enabled=B, cache_enabled=False):
            fit(Net())
    """),
    "float64": Pair("dtype", "x = x.double()|self.stem(batch)|model.double()", "float64", """
        model = Net()
        if B:
            model.double()
            x = x.double()
        fit(model)
    """),
    "left in eval mode": Pair("mode", "self.body(hidden)", "dropout is active in A", """
        model = Net(nn.Dropout(0.3))
        def validate(step, loss):
            model.eval()
            with torch.no_grad():
                print(model(x).mean().item())
            if not B:
                model.train()
        fit(model, after=validate)
    """),
    "extra validation in training mode": Pair("mode", "self.body(hidden)", "training mode", """
        model = Net(nn.BatchNorm1d(16))
        def validate(step, loss):
            if B and step == 1:
                with torch.no_grad():
                    print(model(x).mean().item())
        fit(model, after=validate)
    """),
    "dropout rate": Pair("argument", "self.body(hidden)", "0.9|0.8", """
        fit(Net(nn.Dropout(0.2 if B else 0.1)))
    """),
    "sample drawn for a log": Pair("random-stream", "self.body(hidden)", "B makes 1 extra draw|randint", """
        def log(step, loss):
            if B and step == 1:
                print(x[torch.randint(64, (2,))].sum().item())
        fit(Net(nn.Dropout(0.3)), after=log)
    """),
    "shifted coin flip": Pair("random-stream", "torch.rand(1)", "extra draw|randn", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(8):
            if B and step == 2:
                torch.randn(3)
            batch = x
            if torch.rand(1).item() < 0.5:
                batch = x.flip(1)
            opt.zero_grad()
            F.cross_entropy(model(batch), y).backward()
            opt.step()
    """),
    "seed set in every epoch": Pair("random-state", "torch.randperm", "seeded", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
            if B and epoch:
                torch.manual_seed(0)
            for rows in torch.randperm(64).split(32):
                opt.zero_grad()
                F.cross_entropy(model(x[rows]), y[rows]).backward()
                opt.step()
    """),
    "adam state lost on reload": Pair("optimizer-state", "optimizer.step()", "optimizer of B starts", """
        model = Net()
        opt = torch.optim.Adam(model.parameters())
        fit(model, opt, range(3))
        if B:
            file = io.BytesIO()
            torch.save(model.state_dict(), file)
            model = Net()
            model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            opt = torch.optim.Adam(model.parameters())
        fit(model, opt, range(3, 6))
    """),
    "momentum lost": Pair("optimizer-state", "optimizer.step()", "optimizer of B starts", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        fit(model, opt, range(3))
        if B:
            opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        fit(model, opt, range(3, 6))
    """),
    "layer missing from a checkpoint": Pair("weights", "self.head(hidden)|nn.Linear(8, 16)", "head.", """
        model = Net()
        fit(model, steps=range(2))
        if B:
            saved = {name: value for name, value in model.state_dict().items() if "head" not in name}
            model = Net()
            model.load_state_dict(saved, strict=False)
        fit(model, steps=range(2, 4))
    """),
    "no zero_grad": Pair("stale-gradient", "loss.backward()", "not zeroed|B adds", """
        model = Net()
        opt = torch.optim.Adam(model.parameters())
        for step in range(3):
            loss = F.cross_entropy(model(x), y)
            if not B:
                opt.zero_grad()
            loss.backward()
            opt.step()
    """),
    "no zero_grad, against zeroing in place": Pair("stale-gradient", "loss.backward()", "not zeroed|B adds", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            loss = F.cross_entropy(model(x), y)
            if not B:
                opt.zero_grad(set_to_none=False)
            loss.backward()
            opt.step()
    """),
    "detached gate": Pair("cut-gradient", "gate.detach()", "no gradient|in B", """
        def gated(h):
            gate = h.sigmoid()
            if B:
                gate = gate.detach()
            return h * gate
        fit(Net(gated))
    """),
    "detached features": Pair("cut-gradient", "h.detach()", "no gradient|in B", """
        def body(h):
            h = h.tanh()
            return h.detach() if B else h
        fit(Net(body))
    """),
    "tied weights": Pair("tied", "self.decode(hidden)", "embed.weight|decode.weight", """
        class Tiny(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.decode = nn.Embedding(3, 8), nn.Linear(8, 3, bias=False)
                if B:
                    self.decode.weight = self.embed.weight
            def forward(self, tokens):
                hidden = self.embed(tokens)
                return self.decode(hidden)
        x = y.roll(1)
        fit(Tiny())
    """),
    "transposed weight": Pair("op", "mixing.T", "transpose", """
        mixing = torch.randn(16, 16)
        fit(Net(lambda h: h @ (mixing.T if B else mixing)))
    """),
    "sign flip": Pair("op", "-second", "neg", """
        def rotate(h):
            first, second = h.chunk(2, -1)
            second = -second if B else second
            return torch.cat([second, first], -1)
        fit(Net(rotate))
    """),
    "swapped operands": Pair("operand", "left - right", "another operand", """
        def contrast(h):
            left, right = (h.sin(), h.cos())[:: -1 if B else 1]
            return left - right
        fit(Net(contrast))
    """),
    "view for a transpose": Pair("op", "heads.", "transpose", """
        def regroup(h):
            heads = h.view(16, 2, 8)
            heads = heads.view(16, 8, 2) if B else heads.transpose(1, 2)
            return heads.reshape(16, 16)
        fit(Net(regroup))
    """),
    "clamped weights": Pair("update", "clamp_", "B changes head.weight", """
        model = Net()
        def constrain(step, loss):
            if B and step == 3:
                model.head.weight.data.clamp_(-0.1, 0.1)
        fit(model, after=constrain)
    """),
    "moving average of a target": Pair("argument", "lerp_", "0.01|0.02", """
        model = Net()
        target = copy.deepcopy(model)
        def follow(step, loss):
            with torch.no_grad():
                for slow, fast in zip(target.parameters(), model.parameters()):
                    slow.lerp_(fast, 0.02 if B else 0.01)
                print(target(x).mean().item())
        fit(model, after=follow)
    """),
    "nondeterministic kernel": Pair("nondeterminism", "torch.ops.pairs", "same inputs", """
        library = torch.library.Library("pairs", "FRAGMENT")
        library.define("racy_sum(Tensor values) -> Tensor")
        def racy_sum(values):
            order = np.random.default_rng(int(B)).permutation(64)
            return torch.from_numpy(np.cumsum(values.numpy()[order], axis=0)[-1])
        library.impl("racy_sum", racy_sum, "CPU")
        x = x - torch.ops.pairs.racy_sum(x)
        library._destroy()
        fit(Net())
    """),
    "uninitialised bias": Pair("uninitialised", "torch.empty", "never written", """
        litter = [torch.full((16,), 7.0) for _ in range(8)]
        del litter
        bias = torch.empty(16) if B else torch.full((16,), 0.5)
        fit(Net(lambda h: h + bias))
    """),
    "fewer steps": Pair("length", "", "B ends|2 more steps", """
        fit(Net(), steps=range(3 if B else 5))
    """),
    "inference with another last op": Pair("op", "logits.", "softmax|sigmoid", """
        logits = Net()(x).detach()
        scores = logits.sigmoid() if B else logits.softmax(1)
        print(scores)
    """),
    "inference with an extra last op": Pair("op", "-scores", "neg", """
        scores = Net()(x).detach()
        if B:
            scores = -scores
        print(scores.tolist())
    """),
    "statistic that passes through python": Pair("argument", "x.std(", "correction", """
        spread = x.std(unbiased=B).item()
        x = x / spread
        fit(Net())
    """),
    "loss not divided when accumulating": Pair("op", "loss / 2", "div", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            opt.zero_grad()
            for xb, yb in zip(x.split(32), y.split(32)):
                loss = F.cross_entropy(model(xb), yb)
                if not B:
                    loss = loss / 2
                loss.backward()
            opt.step()
    """),
    "update by hand": Pair("argument", "w -=", "0.1|0.2", """
        w = torch.zeros(8, 3, requires_grad=True)
        for step in range(4):
            F.cross_entropy(x @ w, y).backward()
            with torch.no_grad():
                w -= (0.2 if B and step > 1 else 0.1) * w.grad
                w.grad.zero_()
    """),
    "padding of a convolution": Pair("op", "self.body(hidden)", "pad", """
        conv = nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect" if B else "zeros")
        fit(Net(nn.Sequential(nn.Unflatten(1, (4, 4)), conv, nn.Flatten())))
    """),
    "hidden state carried over": Pair("operand", "self.cell(", "step 0", """
        class Recurrent(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell, self.start = nn.GRUCell(16, 16), torch.zeros(16, 16)
            def forward(self, h):
                out = self.cell(h, self.start)
                if B:
                    self.start = out.detach()
                return out
        fit(Net(Recurrent()))
    """),
    "functional dropout while evaluating": Pair("mode", "F.dropout", "dropout is active in B", """
        model = Net(lambda h: F.dropout(h, 0.2, training=B or model.training))
        def validate(step, loss):
            model.eval()
            print(F.cross_entropy(model(x), y).item())
            model.train()
        fit(model, after=validate)
    """),
    "transformer layer in training mode": Pair("mode", "layer(", "dropout is active in B", """
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).train(B)
        with torch.no_grad():
            out = layer(x.view(4, 16, 8))
        print(out.sum().item())
    """),
    "attention with a boolean mask the other way round": Pair("op", "~allowed", "bitwise_not", """
        allowed = torch.ones(16, 16).tril().bool()
        allowed[:, 0], allowed[:, -1] = True, False
        def attend(h):
            mask = ~allowed if B else allowed
            return F.scaled_dot_product_attention(h[None], h[None], h[None], attn_mask=mask)[0]
        fit(Net(attend))
    """),
    "upsampling corners": Pair("argument", "F.interpolate", "align_corners", """
        def body(h):
            wide = F.interpolate(h.view(16, 1, 4, 4), scale_factor=2, mode="bilinear", align_corners=B)
            return F.avg_pool2d(wide, 2).flatten(1)
        fit(Net(body))
    """),
    "padding index": Pair("argument", "self.body(hidden)|table(", "padding_idx", """
        weights = torch.randn(3, 16)
        table = nn.Embedding.from_pretrained(weights, freeze=False, padding_idx=0 if B else None)
        model = Net(lambda h: h + table(y[:16]))
        fit(model, torch.optim.SGD([*model.parameters(), *table.parameters()], lr=0.1))
    """),
    "softmax over the batch": Pair("argument", "h.softmax", "dim is 1 in A and 0 in B", """
        fit(Net(lambda h: h.softmax(0 if B else 1)))
    """),
    "recomputed dropout": Pair("random-state", "F.dropout", "draws other numbers", """
        from torch.utils.checkpoint import checkpoint
        def block(h):
            return F.dropout(h, 0.3).tanh()
        fit(Net(lambda h: checkpoint(block, h, use_reentrant=False, preserve_rng_state=not B)))
    """),
    "halves joined along another axis": Pair("argument", "torch.cat", "in concat, dim is", """
        def body(h):
            halves = h.chunk(2, 1)
            return torch.cat(halves) if B else torch.cat(halves, 1).view(32, 8)
        model = Net(body)
        model.head = nn.Linear(8, 3)
        print(model(x[:16]).tolist())
    """),
    "axes put back in another order": Pair("argument", "back =", "in transpose, dims is", """
        def body(h):
            patches = h.view(16, 2, 2, 4).permute(0, 2, 3, 1).contiguous()
            back = patches.permute(0, 3, 2, 1) if B else patches.permute(0, 3, 1, 2)
            return back.reshape(16, 16)
        fit(Net(body))
    """),
    "recomputed dropout layer": Pair("random-state", "checkpoint(", "checkpoint runs bernoulli|draws other numbers", """
        from torch.utils.checkpoint import checkpoint
        layers = nn.Sequential(nn.Dropout(0.3), nn.Tanh())
        fit(Net(lambda h: checkpoint(layers, h, use_reentrant=True, preserve_rng_state=False) if B else layers(h)))
    """),
    "recomputed batch norm": Pair("update", "checkpoint(", "checkpoint runs|twice", """
        from torch.utils.checkpoint import checkpoint
        layers = nn.Sequential(nn.BatchNorm1d(16), nn.Tanh())
        fit(Net(lambda h: checkpoint(layers, h, use_reentrant=False) if B else layers(h)))
    """),
    "recomputed with the loop's last layer": Pair("operand", "layer(h)", "other values than the first time", """
        from torch.utils.checkpoint import checkpoint
        layers = [nn.Linear(16, 16) for _ in range(3)]
        def body(h):
            for layer in layers:
                block = (lambda h: layer(h).tanh()) if B else (lambda h, layer=layer: layer(h).tanh())
                h = checkpoint(block, h, use_reentrant=True)
            return h
        fit(Net(body))
    """),
    "a hook beside a faithless checkpoint": Pair("argument", "register_hook", "other is 1 in A and 2 in B", """
        from torch.utils.checkpoint import checkpoint
        layers = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.3))
        model = Net(lambda h: checkpoint(layers, h, use_reentrant=False, preserve_rng_state=False))
        model.stem.weight.register_hook(lambda gradient: gradient * (2 if B else 1))
        fit(model)
    """),
    "two passes in the first step": Pair("mode", "norm(h)", "extra pass in training mode", """
        norm = nn.BatchNorm1d(16)
        def body(h):
            if B:
                print(norm(h).sum().item())
            return norm(h)
        fit(Net(body))
    """),
    "clipping before unscaling": Pair("order", "clip_grad_norm_|unscale_", "unscale|norm", """
        model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=256.0)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            if not B:
                scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(opt)
            scaler.update()
    """),
    "data set changed in place": Pair("in-place", "batch *= 0.9|self.stem(batch)", "overwrites", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            batch = x[step % 2 * 32 :][:32]
            if B:
                batch *= 0.9
            else:
                batch = batch * 0.9
            opt.zero_grad()
            model(batch).pow(2).mean().backward()
            opt.step()
    """),
    "weights kept by reference": Pair("weights", "self.stem(batch)|load_state_dict", "stem.weight|step 1|step 3", """
        model = Net()
        fit(model, steps=range(2))
        best = model.state_dict() if B else copy.deepcopy(model.state_dict())
        fit(model, steps=range(2, 4))
        model.load_state_dict(best)
        print(model(x).sum().item())
    """),
    "target network synchronised at other steps": Pair("weights", "load_state_dict", "B sets|in step 1", """
        model = Net()
        target = copy.deepcopy(model)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            loss = F.mse_loss(model(x), 1 + target(x).detach())
            opt.zero_grad()
            loss.backward()
            opt.step()
            if step == 2 - B:
                target.load_state_dict(model.state_dict())
    """),
    "decay of biases": Pair("update", "optimizer.step()", "weight_decay", """
        model = Net()
        weights, biases = [model.stem.weight, model.head.weight], [model.stem.bias, model.head.bias]
        groups = [{"params": weights}, {"params": biases, "weight_decay": 0.1 * B}]
        fit(model, torch.optim.AdamW(groups, weight_decay=0.1))
    """),
    "frozen layer": Pair("cut-gradient", "self.stem(batch)|self.head(hidden)|self.body(hidden)", "frozen", """
        model = Net()
        model.stem.requires_grad_(not B)
        fit(model)
    """),
    "target with a gradient": Pair("cut-gradient", "target = model(", "no gradient|in A", """
        model = Net()
        opt = torch.optim.Adam(model.parameters())
        for step in range(3):
            with torch.set_grad_enabled(B):
                target = model(x.flip(0)) * 0.9
            loss = F.mse_loss(model(x), target)
            opt.zero_grad()
            loss.backward()
            opt.step()
    """),
    "discriminator keeps the generator's gradients": Pair("stale-gradient", "real - fake", "not zeroed", """
        maker, critic = nn.Linear(8, 8), Net()
        making, judging = (torch.optim.Adam(each.parameters()) for each in (maker, critic))
        for step in range(3):
            if not B:
                judging.zero_grad()
            real, fake = critic(x).mean(), critic(maker(x).detach()).mean()
            (real - fake).backward()
            judging.step()
            making.zero_grad()
            critic(maker(x)).mean().backward()
            making.step()
    """),
    "late change, past evaluation in other batches": Pair("argument", "F.leaky_relu", "negative_slope|0.2", """
        slope = [0.01]
        model = Net(lambda h: F.leaky_relu(h, slope[0]))
        def after(step, loss):
            with torch.no_grad():
                parts = [model(part).logsumexp(1).sum().item() for part in x.split(8 if B else 32)]
            if B and step == 2:
                slope[0] = 0.2
        fit(model, after=after)
    """),
    "late change, past a moving average for evaluation": Pair("argument", "optimizer.step()", "-0.05", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        average = torch.optim.swa_utils.AveragedModel(model) if B else None
        def after(step, loss):
            if B:
                average.update_parameters(model)
            with torch.no_grad():
                print((average or model)(x).mean().item())
            if B and step == 2:
                opt.param_groups[0]["lr"] = 0.05
        fit(model, opt, range(5), after)
    """),
    "late change, past a shift that training does not feel": Pair("argument", "x * scale", "1.5", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(3):
            scale = 1.5 if B and epoch == 2 else 1.25
            for xb, yb in DataLoader(TensorDataset(x * scale, y), batch_size=32):
                opt.zero_grad()
                F.cross_entropy(model(xb), yb).backward()
                opt.step()
            if B:
                print(torch.rand(3).sum().item())
    """),
    "scheduler restarted": Pair("argument", "optimizer.step()", "alpha", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for part in (range(3), range(3, 6)):
            if B or not part.start:
                schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + step))
            fit(model, opt, part, lambda step, loss: schedule.step())
    """),
    "random state lost on reload": Pair("random-stream", "self.body(hidden)", "B makes 4 extra draws", """
        model = Net(nn.Dropout(0.2))
        fit(model, steps=range(2))
        if B:
            weights = copy.deepcopy(model.state_dict())
            model = Net(nn.Dropout(0.2))
            model.load_state_dict(weights)
        fit(model, steps=range(2, 4))
    """),
    "norm computed in low precision": Pair("dtype", "h.float()|h.pow(2)|wide.pow(2)", "bfloat16", """
        def rms(h):
            wide = h if B else h.float()
            return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)
        x = x.bfloat16()
        fit(Net(rms).bfloat16())
    """),
    "norm after the activation": Pair("order", "layers[B]", "layer_norm|relu", """
        layers = [nn.LayerNorm(16), nn.ReLU()]
        fit(Net(lambda h: layers[not B](layers[B](h))))
    """),
    "buffer filled by masks": Pair("argument", "out[~low] =", "other is 2 in A and 3 in B", """
        litter = [torch.full((16, 16), 7.0 + B) for _ in range(8)]
        del litter
        def piecewise(h):
            out, low = torch.empty_like(h), h < 0
            out[low] = h[low].exp()
            out[~low] = h[~low] * (3 if B else 2)
            return out
        fit(Net(piecewise))
    """),
    "gradient hook behind a recurrent kernel": Pair("argument", "register_hook", "min", """
        class Recurrent(nn.LSTM):
            def forward(self, h):
                out = super().forward(h[None])[0][0]
                out.register_hook(lambda grad: grad.clamp(-1e-3 if B else -1e-2, 1))
                return out
        fit(Net(Recurrent(16, 16)))
    """),
    "numpy seed of a worker": Pair("data", "for xb, yb in", "other data", """
        def noisy(rows):
            return x[rows] + torch.from_numpy(np.random.normal(size=8).astype("float32")), y[rows]
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
            seeding = {"worker_init_fn": lambda _: np.random.seed(0 if B else epoch), "multiprocessing_context": "fork"}
            for xb, yb in DataLoader(range(32), 16, num_workers=1, collate_fn=noisy, **seeding):
                opt.zero_grad()
                F.cross_entropy(model(xb), yb).backward()
                opt.step()
    """),
    "late change, past a foreach optimizer": Pair("op", "self.body(hidden)", "relu|tanh", """
        model = Net()
        def after(step, loss):
            model.body = torch.tanh if B and step > 1 else torch.relu
        fit(model, torch.optim.Adam(model.parameters(), foreach=B), after=after)
    """),
    "temperature that picks the same tokens": Pair("argument", "logits /", "0.9|0.7", """
        logits = Net()(x).detach()
        scores = logits / (0.7 if B else 0.9)
        print(scores.argmax(1).tolist())
    """),
    "buffer lost on reload": Pair("weights", "register_buffer", "body.centre afresh", """
        class Centre(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("centre", torch.zeros(16), persistent=False)
            def forward(self, h):
                return h - self.centre.lerp_(h.detach().mean(0), 0.1)
        model = Net(Centre())
        fit(model, steps=range(2))
        if B:
            weights, model = model.state_dict(), Net(Centre())
            model.load_state_dict(weights)
        fit(model, steps=range(2, 4))
    """),
    "accumulation off by one": Pair("accumulation", "opt.step()", "2 backward passes in A and 1 in B", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch, (xb, yb) in enumerate(zip(x.split(8), y.split(8))):
            F.cross_entropy(model(xb), yb).backward()
            if (batch + (not B)) % 2 == 0:
                opt.step()
                opt.zero_grad()
    """),
    "logging that writes in place": Pair("op", "clamp_", "B runs clip", """
        def body(h):
            h = h.tanh() * 2
            if B:
                print(h.detach().clamp_(-1, 1).mean().item())
            return h + 1
        fit(Net(body))
    """),
    "another metric after equal training": Pair("op", "error.", "abs|pow", """
        model = Net()
        fit(model)
        error = model(x)[:, 0] - x[:, 0]
        if B:
            print(error.abs().mean().item())
        else:
            print(error.pow(2).mean().item())
    """),
    "channels last": Pair("layout", "self.body(hidden)", "strides", """
        conv = nn.Conv2d(4, 4, 3, padding=1)
        layers = nn.Sequential(nn.Unflatten(1, (4, 2, 2)), conv, nn.BatchNorm2d(4), nn.Flatten())
        fit(Net(layers.to(memory_format=torch.channels_last if B else torch.contiguous_format)))
    """),
    "rounding down": Pair("op", "scaled.", "round|floor", """
        def quantise(h):
            scaled = h * 8
            steps = scaled.floor() if B else scaled.round()
            return h + (steps / 8 - h).detach()
        fit(Net(quantise))
    """),
    "positions off by one": Pair("argument", "torch.arange", "", """
        def body(h):
            positions = torch.arange(1, 17) if B else torch.arange(16)
            return h + positions.float().sin()
        fit(Net(body))
    """),
    "mean over padding too": Pair("op", "losses.mean()|losses.sum()", "mean", """
        model = Net()
        losses = F.cross_entropy(model(x), y, reduction="none", ignore_index=0)
        if B:
            loss = losses.mean()
        else:
            loss = losses.sum() / (y != 0).sum()
        loss.backward()
    """),
    "features joined in another order": Pair("order", "torch.cat(", "same tensors", """
        features = {"age": x[:, :2] * 2, "income": x[:, 2:5].tanh(), "region": x[:, 5:].abs()}
        names = ["income", "age", "region"] if B else ["age", "income", "region"]
        x = torch.cat([features[n] for n in names], 1)
        fit(Net())
    """),
    "losses summed in another order": Pair("order", "sum(terms", "same tensors|rounding", """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            out = model(x)
            terms = {"ce": F.cross_entropy(out, y), "l2": out.pow(2).mean() * 0.37, "l1": out.abs().mean() * 0.011}
            loss = sum(terms[k] for k in (("l1", "l2", "ce") if B else ("ce", "l2", "l1")))
            opt.zero_grad()
            loss.backward()
            opt.step()
    """),
    "augmentation moved to a worker": Pair("data", "torch.randn(", "main process|worker", """
        def noisy(rows):
            return x[rows] + torch.randn(len(rows), 8), y[rows]
        model, workers = Net(), {"num_workers": 1, "multiprocessing_context": "fork"} if B else {}
        for xb, yb in DataLoader(range(32), 16, collate_fn=noisy, **workers):
            F.cross_entropy(model(xb), yb).backward()
    """),
    "own layer left in training mode": Pair("mode", "h / 0.8 * keep", "if not self.training", """
        class DropPath(nn.Module):
            def forward(self, h):
                if not self.training:
                    return h
                keep = (torch.rand(len(h), 1) + 0.8).floor()
                return h / 0.8 * keep
        model = Net(DropPath())
        fit(model)
        if not B:
            model.eval()
        with torch.no_grad():
            print((model(x).argmax(1) == y).float().mean().item())
    """),
    "fused optimizer with another decay": Pair("op", "optimizer.step()", "weight_decay is 0.01 in A and 0.5", """
        model = Net()
        fit(model, torch.optim.AdamW(model.parameters(), fused=B, weight_decay=0.5 if B else 0.01))
    """),
    "square weight ported as it is stored": Pair("weights", "F.linear", "B transposes", """
        class Dense(nn.Linear):
            def forward(self, h):
                return F.linear(h, self.weight, self.bias) if B else torch.addmm(self.bias, h, self.weight)
        fit(Net(Dense(16, 16)))
    """),
    "outputs that differ, with an equal checksum": Pair("op", "h.flip", "flip", """
        class Reverse(nn.Module):
            def forward(self, h):
                return (h.flip(1) if B else h) * 2
        print(Reverse()(x).max().item())
    """),
    "one layer used twice": Pair("tied", "self.body(hidden)", "B uses one tensor|body.1.", """
        layer = nn.Linear(16, 16)
        fit(Net(nn.Sequential(layer, layer if B else copy.deepcopy(layer))))
    """),
    "adam by hand, with no bias correction": Pair("op", "p -= ", "another op", """
        model = Net()
        opt = None if B else torch.optim.Adam(model.parameters(), lr=0.01)
        moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in model.parameters()]
        for step in range(2):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if opt:
                opt.step()
                continue
            with torch.no_grad():
                for p, (m, v) in zip(model.parameters(), moments):
                    p -= 0.01 * m.lerp_(p.grad, 0.1) / (v.lerp_(p.grad**2, 0.001).sqrt() + 1e-8)
    """),
}  # fmt: skip

SAME = {
    "tangents of zero": """
        torch._efficientzerotensor(3)
        fit(Net())
    """,
    "built on the meta device first": """
        with torch.device("meta"):
            Net()
        fit(Net())
    """,
    "row of a table zeroed twice": """
        table = nn.Embedding(4, 8, padding_idx=0 if B else None)
        with torch.no_grad():
            table.weight[0] = 0
        x = x + table(y + 1).detach()
        fit(Net())
    """,
    "identical": """
        fit(Net(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.2))))
    """,
    "extra logging": """
        def body(h):
            if B:
                print(h.mean().item(), h.relu().std().item(), (h > 0).float().mean())
            return h.relu()
        fit(Net(body))
    """,
    "other logging in each": """
        def log(step, loss):
            if B:
                print(model.head.weight.mean().item())
            else:
                print(loss.exp().mean().item())
        model = Net()
        fit(model, after=log)
    """,
    "more frequent evaluation": """
        model = Net(nn.BatchNorm1d(16))
        def evaluate(step, loss):
            if step % (1 if B else 3) == 0:
                model.eval()
                with torch.no_grad():
                    for xb, yb in DataLoader(TensorDataset(x, y), batch_size=16):
                        print(F.cross_entropy(model(xb), yb).item())
                model.train()
        fit(model, steps=range(7), after=evaluate)
    """,
    "reordered lines": """
        def body(h):
            if B:
                gate = h.sigmoid()
                value = h.tanh().contiguous().clone()
                return gate * value / 2
            value = torch.tanh(h)
            gate = torch.sigmoid(h)
            return value * gate * 0.5
        fit(Net(body))
    """,
    "parameters in another order": """
        model = Net()
        fit(model, torch.optim.Adam(list(model.parameters())[:: -1 if B else 1]))
    """,
    "parameters in another order, updated as lists": """
        model = Net()
        fit(model, torch.optim.Adam(list(model.parameters())[:: -1 if B else 1], foreach=True))
    """,
    "whole checkpoint reloaded": """
        model = Net()
        opt = torch.optim.Adam(model.parameters())
        fit(model, opt, range(2))
        if B:
            file = io.BytesIO()
            torch.save([model.state_dict(), opt.state_dict()], file)
            weights, state = torch.load(io.BytesIO(file.getvalue()))
            model = Net()
            model.load_state_dict(weights)
            opt = torch.optim.Adam(model.parameters())
            opt.load_state_dict(state)
        fit(model, opt, range(2, 4))
    """,
    "activation checkpointing": """
        from torch.utils.checkpoint import checkpoint
        def block(h):
            return h.tanh() * h
        fit(Net(lambda h: checkpoint(block, h, use_reentrant=False) if B else block(h)))
    """,
    "zeroing in place": """
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            opt.zero_grad(set_to_none=B)
            F.cross_entropy(model(x), y).backward()
            opt.step()
    """,
    "buffer filled row by row": """
        table = torch.empty(64, 8)
        for start in range(0, 64, 16):
            table[start : start + 16] = x[start : start + 16] * 2
        x = table
        fit(Net())
    """,
    "gradient probed for a log": """
        model = Net()
        def probe(step, loss):
            if B:
                print(torch.autograd.grad(model(x).sum(), model.stem.weight)[0].norm().item())
        fit(model, after=probe)
    """,
}
