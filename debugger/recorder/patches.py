"""Changes to a framework that last only as long as the recording."""

from contextlib import ExitStack


def replace_attribute(owner: object, name: str, replacement: object, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, replacement)
