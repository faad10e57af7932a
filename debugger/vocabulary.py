"""One vocabulary for the ops of every framework, so that each analysis is written once.

The common names are the engine's. An op that the table lacks keeps its own name, in lower case.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import lru_cache

# Common name: what PyTorch, NumPy and TensorFlow call it, after `_plain_name`.
_SYNONYMS = {
    "abs": "absolute fabs",
    "acos": "arccos",
    "acosh": "arccosh",
    "add": "add_v2 add_n bias_add assign_add_variable_op",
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
    "cast": "to_copy to astype float16 float32 float64",
    "clip": "clamp clamp_min clamp_max clip_by_value",
    "concat": "cat concatenate concat_v2 hstack vstack dstack column_stack append",
    "conv": "convolution conv1d conv2d conv3d conv2_d",
    "copy": "clone contiguous array asarray asanyarray ascontiguousarray deepcopy assign_variable_op",
    "cumprod": "multiply_accumulate",
    "cumsum": "add_accumulate",
    "cross_entropy": "nll_loss nll_loss_forward nll_loss2d_forward cross_entropy_loss "
    "softmax_cross_entropy_with_logits sparse_softmax_cross_entropy_with_logits",
    "ctc_loss": "cudnn_ctc_loss",
    "digamma": "psi",
    "div": "divide true_divide truediv real_div",
    "empty": "empty_like empty_strided empty_permuted new_empty new_empty_strided ndarray",
    "enter": "lift_fresh lift_fresh_copy iterator_get_next iterator_get_next_sync eager_const "
    "optional_get_value restore_v2 dataset_to_single_element",
    "eq": "equal",
    "fill": "full full_like new_full scalar_tensor",
    "gather": "gather_v2 gather_nd index index_select take take_along_axis masked_select embedding resource_gather "
    "compress delete choice permutation shuffle",
    "ge": "greater_equal",
    "group_norm": "native_group_norm",
    "gt": "greater",
    "identity": "alias detach stop_gradient read_variable_op",
    "isfinite": "is_finite",
    "isinf": "is_inf",
    "isnan": "is_nan",
    "layer_norm": "native_layer_norm",
    "le": "less_equal",
    "lgamma": "gammaln",
    "lt": "less",
    "logsumexp": "logaddexp_reduce",
    "matmul": "mm bmm mv dot mat_mul batch_mat_mul_v2 batch_mat_mul_v3",
    "max": "amax maximum_reduce",
    "min": "amin minimum_reduce",
    "mod": "remainder fmod floor_mod",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "norm": "vector_norm",
    "pow": "power float_power",
    "prod": "multiply_reduce",
    "read": "local_scalar_dense item",
    "reshape": "view unsafe_view reshape_alias squeeze unsqueeze expand_dims flatten ravel atleast_1d atleast_2d",
    "scatter": "index_put index_put_impl setitem slice_scatter select_scatter masked_scatter index_copy put "
    "copyto place putmask fill_diagonal put_along_axis",
    "slice": "select narrow getitem strided_slice iter",
    "sigmoid": "expit",
    "softmax": "safe_softmax masked_softmax",
    "split": "split_with_sizes unsafe_split chunk unbind unpack array_split hsplit vsplit split_v",
    "stack": "pack",
    "sub": "subtract assign_sub_variable_op",
    "sum": "add_reduce",
    "transpose": "t m_t permute swapaxes moveaxis",
    "unscale": "amp_foreach_non_finite_check_and_unscale",
    "where": "select_v2",
}
_COMMON = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}

# Their op types are whole dotted names, where PyTorch's are `namespace.name.overload`.
PYTHON_LIBRARIES = frozenset({"numpy", "scipy", "sklearn", "pandas", "numba"})
_UFUNC_METHODS = {"reduce", "accumulate", "reduceat", "outer", "at"}


@lru_cache(maxsize=4096)
def common_name(op_type: str) -> str:
    """`aten.log_.default`, `numpy.log` and `Log` are all `log`."""
    name = "where" if op_type == "Select" else _plain_name(op_type)  # PyTorch's `select` takes a slice.
    return _COMMON.get(name, name)


def _plain_name(op_type: str) -> str:
    parts = op_type.split(".")
    name = parts[1] if len(parts) == 3 and parts[0] not in PYTHON_LIBRARIES and parts[2] != "enter" else parts[-1]
    if parts[0] == "numpy" and len(parts) == 3 and name in _UFUNC_METHODS and parts[1] != "linalg":
        name = f"{parts[1]}_{name}"
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().strip("_")
    return name.removeprefix("foreach_").removeprefix("linalg_").removeprefix("special_")


def derivative_name(derivative: str) -> str:
    """The common name of the op that a derivative such as `SqrtBackward0` or `SqrtGrad` belongs to."""
    name = re.sub(r"(Backward\d*|Grad)$", "", derivative.rpartition("::")[2])
    if "Backward" not in derivative:
        return common_name(name)
    # Autograd capitalises the letter after a digit, as in `Log1P` and `MaxPool2D`.
    name = re.sub(r"(?<=\d)(?<!L1)[A-Z]", lambda letter: letter[0].lower(), name)
    return common_name(f"aten.{name}.default")


def spellings(op_type: str) -> set[str]:
    """`aten.add_.Tensor` is also `aten.add_` and `add_`."""
    parts = op_type.lower().split(".")
    return {op_type.lower(), ".".join(parts[:2]), parts[1] if len(parts) == 3 else parts[-1]}


def matching_op_types(op_types: Collection[str], typed: str) -> set[str]:
    """A common name such as `matmul` takes in its whole family, and a framework's own name just that op."""
    typed = typed.strip().replace("::", ".").removeprefix("torch.ops.")
    lowered = typed.lower()
    if "*" in typed:
        return {each for each in op_types if any(fnmatchcase(form, lowered) for form in spellings(each))}
    common = {each: common_name(each) for each in op_types}
    exact = {each for each in op_types if lowered in spellings(each)}
    family = {each for each, name in common.items() if lowered in (name, name.replace("_", ""))}
    if exact or family or lowered.startswith("aten."):
        return exact | family
    return {each for each, name in common.items() if name == common_name(typed)}  # Another framework's name for it.
