"""How ops treat NaNs and infinities, by their common names."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Ops whose results are elements of their operands, unchanged.
MOVES = _names("""
    as_strided broadcast concat constant_pad_nd copy diagonal enter fill flip gather identity index_fill masked_fill pad
    repeat reshape roll scatter slice split stack tile transpose tril triu unfold where
    select_backward slice_backward
""")
# Ops that choose among elements by size. A masked row stays masked through them.
SELECTIONS = _names("clip cummax cummin logaddexp logsumexp log_softmax max maximum min minimum relu sort topk")
ELEMENTWISE = _names("""
    abs acos acosh add addcdiv addcmul asin atan atan2 atanh cast clip cos cosh digamma div elu erf erfinv exp exp2
    expm1 gelu hypot lerp lgamma log log10 log1p log2 logaddexp logit maximum minimum mod mul neg pow reciprocal relu rsqrt
    rsub sigmoid silu sin sinh softplus sqrt square sub tan tanh unscale xlogy
""")
# Ops for which the sign of an infinity in the result is that of one in an operand, unless they overflow.
KEEPS_SIGN = MOVES | SELECTIONS | _names("add cast cumsum exp exp2 expm1 log log10 log1p log2 mean sqrt sum")
# Ops that have a pole, an edge to their domain or a quick overflow.
SINGULAR = _names("""
    acos acosh addcdiv asin atanh cosh div erfinv exp exp2 expm1 lgamma log log10 log1p log2 logit mod pow reciprocal
    rsqrt sinh sqrt xlogy
""")
# Ops for which an infinite argument is a setting, and is never written to the result.
TAKES_INFINITE_SETTING = _names("cdist cdist_forward clip dist hardtanh norm renorm")


def lane_operands(op_type: str, operands: int, results: int, slot: int) -> list[int]:
    """The positions of the operands that result `slot` depends on. Ops over lists of tensors work lane by lane."""
    if "._foreach_" not in op_type or operands < results:
        return list(range(operands))
    in_lanes = operands - operands % results
    return [*range(slot, in_lanes, results), *range(in_lanes, operands)]
