"""One vocabulary for the ops of every framework, so that each analysis is written once.

The common names are the engine's. An op that the table lacks keeps its own name, in lower case.
"""

import re
from functools import lru_cache

# Common name: what PyTorch, NumPy and TensorFlow call it, after `_plain_name`.
_SYNONYMS = {
    "abs": "absolute fabs",
    "acos": "arccos",
    "acosh": "arccosh",
    "add": "add_v2 add_n bias_add",
    "asin": "arcsin",
    "atan": "arctan",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "attention": "scaled_dot_product_attention scaled_dot_product_attention_math native_multi_head_attention "
    "scaled_dot_product_flash_attention scaled_dot_product_flash_attention_for_cpu transformer_encoder_layer_fwd "
    "scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention",
    "batch_norm": "native_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training cudnn_batch_norm "
    "batch_norm_with_update fused_batch_norm_v3",
    "broadcast": "expand broadcast_to",
    "cast": "to_copy to astype",
    "clip": "clamp clamp_min clamp_max clip_by_value",
    "concat": "cat concatenate concat_v2 hstack vstack",
    "conv": "convolution conv1d conv2d conv3d conv2_d",
    "copy": "clone contiguous",
    "cross_entropy": "nll_loss nll_loss_forward nll_loss2d_forward cross_entropy_loss "
    "softmax_cross_entropy_with_logits sparse_softmax_cross_entropy_with_logits",
    "div": "divide true_divide truediv real_div",
    "empty": "empty_like empty_strided empty_permuted new_empty new_empty_strided",
    "enter": "lift_fresh lift_fresh_copy",
    "eq": "equal",
    "fill": "full full_like new_full scalar_tensor",
    "gather": "gather_v2 gather_nd index index_select take take_along_axis masked_select embedding resource_gather",
    "ge": "greater_equal",
    "group_norm": "native_group_norm",
    "gt": "greater",
    "identity": "alias detach stop_gradient read_variable_op",
    "layer_norm": "native_layer_norm",
    "le": "less_equal",
    "lt": "less",
    "matmul": "mm bmm mv dot mat_mul batch_mat_mul_v2",
    "max": "amax",
    "min": "amin",
    "mod": "remainder fmod floor_mod",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "norm": "vector_norm",
    "pow": "power",
    "read": "local_scalar_dense item",
    "reshape": "view unsafe_view reshape_alias squeeze unsqueeze expand_dims flatten ravel",
    "scatter": "index_put index_put_impl setitem slice_scatter select_scatter masked_scatter index_copy put",
    "slice": "select narrow getitem strided_slice",
    "softmax": "safe_softmax masked_softmax",
    "split": "split_with_sizes unsafe_split chunk unbind unpack",
    "stack": "pack",
    "sub": "subtract",
    "transpose": "t permute swapaxes",
    "unscale": "amp_foreach_non_finite_check_and_unscale",
    "where": "select_v2",
}
_COMMON = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}


@lru_cache(maxsize=4096)
def common_name(op_type: str) -> str:
    """`aten.log_.default`, `numpy.log` and `Log` are all `log`."""
    name = _plain_name(op_type)
    return _COMMON.get(name, name)


def _plain_name(op_type: str) -> str:
    parts = op_type.split(".")
    name = parts[1] if len(parts) == 3 and parts[0] != "numpy" else parts[-1]
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().strip("_")
    return name.removeprefix("foreach_").removeprefix("linalg_").removeprefix("special_")


def derivative_name(derivative: str) -> str:
    """The common name of the op that a derivative such as `SqrtBackward0` belongs to."""
    return common_name(re.sub(r"Backward\d*$", "", derivative.rpartition("::")[2]))
