import re

import torch

from eagerdbg.vocabulary import common_name, derivative_name


def test_a_derivative_goes_by_the_name_of_its_op():
    ops = {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    by_letters = {op.replace("_", ""): op for op in sorted(ops) if not op.endswith("_")}
    letters = {name: re.sub(r"Backward\d*$", "", name).lower() for name in dir(torch._C._functions)}
    # Autograd spells `sampler_2d` and `pool2d` alike, so the underscore cannot be told.
    pairs = {name: by_letters[each] for name, each in letters.items() if each in by_letters and "sampler" not in each}
    assert len(pairs) > 400
    assert {name for name, op in pairs.items() if derivative_name(name) != common_name(f"aten.{op}.default")} == set()


def test_tensorflows_select_is_where():
    assert derivative_name("SelectGrad") == "where"
