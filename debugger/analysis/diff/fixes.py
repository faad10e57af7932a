"""What usually cures each kind of difference."""

from eagerdbg.analysis.wording import UNINITIALISED_FIX

_OPTIMIZER_FIX = "give both optimizers the same settings and schedule; a checkpoint must hold the scheduler's state too"
_FIXES = {
    "argument": "pass the same value in both runs",
    "op": "make both runs compute the same thing here",
    "order": "run these ops in the same order in both runs",
    "operand": "hand this op the same tensor in both runs",
    "shape": "give it one shape in both runs: look for another batch size, or a squeeze or keepdim that only one has",
    "update": "make this write in both runs, or in neither",
    "length": "run both for the same number of steps",
    "lost-state": "save this tensor in the checkpoint and load it; in a module, register it as a buffer",
    "data": "feed both runs the same batches in the same order: seed NumPy, `random` and the loader's workers too, "
    "and sort sets and lists of files",
    "weights": "seed and build both models alike, and load or copy the same weights at the same points",
    "tied": "tie the weights in both runs, and again after loading or replacing either",
    "mode": "call model.eval() and model.train() at the same points in both runs",
    "dtype": "use one dtype and one autocast setting in both runs, or look past the rounding with --rtol",
    "random-stream": "give the extra draws a generator of their own, or put them inside torch.random.fork_rng()",
    "random-state": "seed both runs alike; a checkpoint must hold the generators' state too (torch.get_rng_state)",
    "optimizer-state": "keep the optimizer, or save optimizer.state_dict() with the weights and load it",
    "stale-gradient": "call zero_grad() before this backward pass",
    "accumulation": "sum the same samples into each update, and weigh each part's loss by its share of them (of the "
    "tokens, where some are ignored)",
    "rounding": "look past the rounding with --rtol 1e-4",
    "unsynchronised": "call the model through its DistributedDataParallel wrapper, not through .module or under "
    "no_sync(), or all-reduce this gradient; a sharded parameter differs by design",
    "cut-gradient": "detach or freeze the same tensors in both runs; item(), numpy() and torch.tensor() detach too",
    "in-place": "use the op's out-of-place form, or clone the tensor first",
    "uninitialised": UNINITIALISED_FIX,
    "device": "look past the rounding with --rtol",
    "layout": "call .contiguous() in both runs, or look past the rounding with --rtol",
    "compiled": "record both runs with --eager",
    "nondeterminism": "call torch.use_deterministic_algorithms(True), or look past it with --rtol",
    "other-rank": "compare the other ranks with --rank",
    "drift": "compare without a tolerance to see where they begin",
    "unexplained": "record both runs with --mode full-health",
    "weak-evidence": "record both runs with --mode full-health",
    "no-summaries": "record both runs with `eagerdbg run --mode full-health`",
    "unrelated": "compare two runs of one program, or of a program and its port",
    "uncounted-steps": "call eagerdbg.step(n) at the start of each step",
    "batch-size": "use one batch size in both runs; with --rtol 1e-4, the same lines are compared by their totals",
    "no-common-steps": "record the same steps of both runs",
}


def usual_fix(kind: str, in_optimizer: bool) -> str:
    return _OPTIMIZER_FIX if in_optimizer and kind in ("argument", "op", "update") else _FIXES.get(kind, "")
