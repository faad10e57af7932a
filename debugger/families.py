"""How ops treat NaNs and infinities, by their common names."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Ops that bring data in. `set` attaches a storage that a checkpoint or a worker has filled.
ENTRIES = _names("enter set")
# Ops whose results are elements of their operands, unchanged.
MOVES = _names("""
    as_strided block_diag broadcast concat constant_pad_nd copy diag_embed diagonal enter fill flip gather identity
    index_fill masked_fill pad pixel_shuffle placeholder repeat repeat_interleave reshape roll rot90 scatter
    select_backward slice slice_backward split stack tile transpose tril triu unfold unique unique2 upsample_nearest1d
    upsample_nearest2d where
""")
# Ops that choose among elements by size. A masked row stays masked through them.
SELECTIONS = _names("""
    aminmax clip cummax cummin fmax fmin kthvalue log_softmax logaddexp logcumsumexp logsumexp max
    max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum nanmax nanmedian nanmin partition relu
    scatter_reduce sort topk
""")
ELEMENTWISE = _names("""
    abs acos acosh add addcdiv addcmul asin atan atan2 atanh cast ceil clip cos cosh digamma div elu erf erfinv exp
    exp2 expm1 floor gelu hypot leaky_relu lerp lgamma log log10 log1p log2 logaddexp logit maximum minimum mod mul
    nan_to_num neg pow reciprocal relu round rsqrt rsub sigmoid sign silu sin sinh softplus sqrt square sub tan tanh
    unscale xlogy
""")
LOGARITHMS = _names("log log10 log1p log2")
LOG_SUMS = _names("logaddexp logcumsumexp logsumexp")
EXPONENTIALS = _names("cosh exp exp2 expm1 sinh")
# Ops that weigh the elements of a row against each other. They absorb -inf, unless the whole row is -inf.
SOFTMAXES = _names("attention log_softmax softmax")
# Ops that multiply every element of a row by a weight. No mask survives them.
PRODUCTS = _names("addmm addmv baddbmm batch_norm conv einsum group_norm layer_norm matmul outer")
# Ops by which a program shows that it expects NaNs: it looks for them, or leaves them out.
FINITENESS_TESTS = _names("eq isfinite isinf isnan ne")
IGNORES_NAN = _names("nan_to_num nanmax nanmean nanmedian nanmin nanpercentile nanquantile nanstd nansum nanvar")
# Ops that turn scores into predictions, which are finite whatever the scores are.
COMPARISONS = _names("ge gt le lt")
DECISIONS = COMPARISONS | _names("argmax argmin argsort max min sort topk")
# Ops that take each element from one of two operands, as a mask says.
CHOICES = _names("masked_fill scatter where")
# Ops for which the sign of an infinity in the result is that of one in an operand, unless they overflow.
KEEPS_SIGN = MOVES | SELECTIONS | _names("add baddbmm cast cumsum exp exp2 expm1 log log10 log1p log2 mean sqrt sum")
# Ops that give 0 where their first operand is all zeros.
KEEPS_ZERO = MOVES | _names("abs cast clip div max mean neg norm pow sqrt square std sum")
# Ops that have a pole, an edge to their domain or a quick overflow.
SINGULAR = _names("""
    acos acosh addcdiv asin atanh cosh div erfinv exp exp2 expm1 lgamma log log10 log1p log2 logit mod pow reciprocal
    rsqrt sinh sqrt xlogy
""")
# Ops for which an infinite argument is a setting, and is never written to the result.
TAKES_INFINITE_SETTING = _names("cdist cdist_forward clip dist hardtanh norm renorm")
_SINGLE_OPS = KEEPS_SIGN | ELEMENTWISE | SOFTMAXES | PRODUCTS | _names("cross_entropy norm prod std var")


def works_on_lists(op_type: str) -> bool:
    return "._foreach_" in op_type


def is_collective(op_type: str) -> bool:
    return "c10d" in op_type.partition(".")[0]


def lane_operands(op_type: str, operands: int, results: int, slot: int) -> list[int]:
    """The positions of the operands that result `slot` depends on. Ops over lists of tensors work lane by lane."""
    if not works_on_lists(op_type) or operands < results:
        return list(range(operands))
    in_lanes = operands - operands % results
    return [*range(slot, in_lanes, results), *range(in_lanes, operands)]


def is_single_op(name: str) -> bool:
    """As against a whole compiled function, whose name is in no family."""
    return name in _SINGLE_OPS
