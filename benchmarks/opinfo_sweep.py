"""Runs PyTorch's own OpInfo samples, forward and backward, with and without the recorder.

It lists each op whose bits or errors change, and each that makes the recorder give up. An op that differs between
two plain runs is counted apart. Exits 1 if anything changed.
"""

import argparse
import contextlib
import itertools
import math
import sys
import tempfile
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import eagerdbg

UNINITIALISED = ("empty", "new_empty", "resize_")


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = dense.flatten().clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def run_sample(op, sample):
    try:
        results = tensors_in(op(sample.input, *sample.args, **sample.kwargs))
        leaves = [tensor for tensor in tensors_in([sample.input, sample.args, sample.kwargs]) if tensor.requires_grad]
        roots = [result for result in results if result.requires_grad and result.layout is torch.strided]
        if roots and leaves:
            seeds = [torch.randn_like(root) for root in roots]
            for scale in (1, -1, math.inf):  # Some ways of masking a gradient differ only in -0.0, or in inf * 0.
                scaled = [seed * scale for seed in seeds]
                results += tensors_in(torch.autograd.grad(roots, leaves, scaled, retain_graph=True, allow_unused=True))
    except Exception as error:
        return type(error)
    return [bits(result) for result in results]


def outcomes(op, dtype, count, context):
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), count))
    with context:
        return [run_sample(op, sample) for sample in samples]


def check(op, dtype, count):
    plain = outcomes(op, dtype, count, contextlib.nullcontext())
    with tempfile.TemporaryDirectory() as trace:
        recorded = outcomes(op, dtype, count, eagerdbg.record(trace))
        if losses := eagerdbg.open(trace).trace.losses:
            return losses[0]
    if recorded == plain:
        return None
    repeatable = all(outcomes(op, dtype, count, contextlib.nullcontext()) == plain for _ in range(5))
    return "changed" if repeatable else "differs between plain runs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["float32", "complex64", "bfloat16"])
    parser.add_argument("--samples", type=int, default=20, help="for each op (default: %(default)s)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    failures = 0
    for dtype in (getattr(torch, name) for name in arguments.dtypes):
        ops = [op for op in op_db if op.supports_dtype(dtype, "cpu") and not op.name.startswith(UNINITIALISED)]
        findings = {op.full_name: found for op in ops if (found := check(op, dtype, arguments.samples))}
        print(f"{dtype}: {len(ops)} ops", *(f"  {name}: {found}" for name, found in findings.items()), sep="\n")
        failures += sum("plain runs" not in found for found in findings.values())
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
