"""What the name of a parameter says."""


def module_of(parameter: str) -> str:
    """`blocks.0.weight` is in `blocks.0`, and Keras's `sequential/dense/kernel` in `sequential.dense`."""
    return parameter.replace("/", ".").rpartition(".")[0]
