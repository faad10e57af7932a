import numpy as np
import pytest
from engine.programs import built, ops
from numpy.testing import assert_array_equal

import eagerdbg.engine as E
from eagerdbg.engine import Node

ROW = np.float32([1, 2, 3])
GRID = np.float32([[1, 2], [3, 5]])


def candidates(rules, function, *arrays, **options):
    """The candidates at the function's result. Parameters are nodes 0, 1, ..."""
    tracker, handle = built(function, *(arrays or [ROW] * function.__code__.co_argcount))
    graph = E.nodes_of(tracker.instructions(handle))
    return E.Matcher(E.make_voters(E.parse_rules(rules)), **options).match(graph).get(graph[-1].operands[0], [])


def bindings(*arguments, **options):
    return [each.bindings for each in candidates(*arguments, **options) if each.kind == "convertible"]


def simplified(function, *arrays, rules=None, **options):
    tracker, handle = built(function, *arrays)
    return tracker, E.simplify(tracker, handle, E.parse_rules(rules) if isinstance(rules, str) else rules, **options)


def test_rules_build_one_voter_per_op_type():
    rules = E.parse_rules("# stable forms\r\nlog(1+x) => log1p(x)\r\n\r\nmine [exact]: log(exp(x)) => x  # why\r\n")
    assert set(E.make_voters(rules)) == {"log", "add", "exp"}
    assert [(rule.name, rule.kind, rule.rewrite) for rule in rules] == [
        ("log(1+x)", "", "log1p(x)"),
        ("mine", "exact", "x"),
    ]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("log(x) => y", "the symbol y is not bound"),
        ("log(x) | exp(y) => x", "the symbol x is not bound"),
        ("log(_) => _", "the symbol _ is not bound"),
        ("log(x) => sum(x, axis=a)", "the symbol a is not bound"),
        ("log(x) => reshape(x)", "the symbol dims is not bound"),
        ("log(x) => x if mask(y)", "the symbol y is not bound"),
        ("log(x)", "expected one '=>'"),
        ("log(x => x", "never closed"),
        ("log(x) =>", "cannot read"),
        ("x => log(x)", "needs an op"),
        ("lg(x) => x", "no op 'lg'; did you mean 'log'"),
        ("log(x, y) => x", "does not take 2 operands"),
        ("sum(x, dim=0) => x", "no attribute 'dim'"),
        ("sub(x, *rest) => x", "only end a sum or a product"),
        ("add(*rest, x) => x", "is not an op, a number or a symbol"),
        ("add(x, *rest) => rest", "a rest in the pattern, but is used as an operand"),
        ("sum(x, axis=x) => x", "both"),
        ("x.log() => x", "is not an op"),
        ("log(x) => x | 1", "cannot have alternatives"),
        ("log(x) => x if big(x)", "the conditions are"),
        ("log(x) => x if dtype(x, float7)", "not a dtype"),
        ("-" * 100 + "x => x", "nests more than"),
        ("+".join(["(x|y)"] * 20) + " => 0", "alternatives"),
        ("x+" * 600 + "x => x", "1000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_an_ill_formed_rule_names_its_line_and_cause(rule, cause):
    with pytest.raises(E.RuleError, match=f"^my.rules:2: .*{cause}"):
        E.parse_rules(f"x*1 => x\n{rule}", "my.rules")


def test_rules_load_from_a_file_as_an_editor_saves_it(tmp_path):
    path = tmp_path / "mes règles.rules"
    with pytest.raises(E.RuleError, match="No such file"):
        E.load_rules(path)
    path.write_bytes("\ufeffunité: x*1 => x\r\n".encode())
    assert [rule.name for rule in E.load_rules(path)] == ["unité"]


def test_each_node_is_visited_once_operands_first_and_no_voters_match_no_op():
    graph, visited = (Node("input"), Node("exp", (0,)), Node("mul", (1, 1))), []
    assert E.Matcher({}, scalarize=visited.append).match(graph) == {}
    assert visited == list(graph)


def test_only_an_immutable_scalar_is_a_scalar_and_1_equals_1_point_0():
    assert bindings("x*1 => x", lambda x: x * 1.0) == bindings("x*1.0 => x", lambda x: x * 1, np.int32(5)) == [{"x": 0}]
    assert bindings("x*0.1 => x", lambda x: x * 0.1) == [{"x": 0}]
    assert not bindings("x*1 => x", lambda x, y: x * y, ROW, np.float32(1))
    assert not bindings("x*1 => x", lambda x: x * np.ones(3))


def test_the_scalarize_hook_is_replaceable():
    def second_parameter_is_one(node):
        return 1 if node.attrs.get("number") == 1 else None

    assert bindings("x*1 => x", lambda x, y: x * y, scalarize=second_parameter_is_one) == [{"x": 0}]


def test_a_symbol_binds_a_node_that_has_no_voter_or_no_votes():
    graph = [Node("aten::mystery"), Node("log", (0,)), Node("exp", (1,)), Node("log", (2,))]
    found = E.Matcher(E.make_voters(E.parse_rules("log(exp(x)) => x"))).match(graph)
    assert list(found) == [2, 3]
    assert found[3][0].bindings == {"x": 1}


def test_candidates_are_scalar_intermediate_or_convertible():
    graph = [Node("input"), Node("constant", scalar=1), Node("add", (0, 1)), Node("log", (2,))]
    found = E.Matcher(E.make_voters(E.parse_rules("log(1+x) => log1p(x)"))).match(graph)
    assert [[each.kind for each in found[at]] for at in found] == [["scalar"], ["intermediate"], ["convertible"]]


def test_a_symbol_means_one_node_and_all_consistent_bindings_are_kept():
    assert not bindings("x-x => 0", lambda a, b: a - b)
    assert bindings("x-x => 0", lambda a: a - a) == [{"x": 0}]
    assert bindings("x*y => x", lambda a, b: a * b) == [{"x": 0, "y": 1}, {"x": 1, "y": 0}]
    assert bindings("x*y/y => x", lambda a, b: a * b / a) == [{"x": 1, "y": 0}]


def test_attributes_bind_like_symbols():
    rule = "sum(x)/sum(y) => mean(x)/mean(y)"
    expected = [{"x": 0, "y": 1, "axis": (1,), "keepdims": False}]
    assert bindings(rule, lambda a, b: a.sum(-1) / b.sum(1), GRID, GRID) == expected
    assert not bindings(rule, lambda a, b: a.sum(0) / b.sum(1), GRID, GRID)
    assert bindings("sum(x, axis=_)/sum(y, axis=1) => x", lambda a, b: a.sum(0) / b.sum(1), GRID, GRID)
    assert not bindings("sum(x, keepdims=True) => x", lambda a: a.sum())


def test_ordered_ops_match_by_position_and_arity():
    assert bindings("1-x => x", lambda a: 1 - a)
    assert not bindings("1-x => x", lambda a: a - 1)
    assert not bindings("concat(x, y) => x", lambda a: E.concat([a, a, a]))


def test_commutative_ops_match_in_any_order_with_backtracking_over_sub_patterns():
    rule = "exp(x) + exp(y) + log(y) + x*z => z"
    assert bindings(rule, lambda a, b, c: c * b + E.exp(a) + (E.log(a) + E.exp(b))) == [{"x": 1, "y": 0, "z": 2}]
    assert bindings("maximum(0, x) => relu(x)", lambda a: E.maximum(a, 0)) == [{"x": 0}]


@pytest.mark.parametrize(
    "function",
    [lambda a, b: (a + b) + (-a + b), lambda a, b: b + (b + (-a + a)), lambda a, b: ((b + a) + b) + -a],
)
def test_a_group_matches_however_bracketed_and_rest_keeps_repeats(function):
    assert bindings("add(x, -x, *rest) => add(*rest)", function) == [{"x": 0, "rest": (1, 1)}]


def test_rest_may_be_empty_and_is_matched_only_at_the_groups_head():
    rule = "mul(2, x, *rest) => x"
    assert bindings(rule, lambda a: a * 2) == [{"x": 0, "rest": ()}]
    graph = [Node("input"), Node("constant", scalar=2), Node("mul", (0, 1)), Node("mul", (2, 0))]
    assert list(E.Matcher(E.make_voters(E.parse_rules(rule))).match(graph)) == [1, 3]


def test_a_group_reaches_through_a_shared_sum_without_blowing_up():
    def doubling(a):
        for _ in range(200):
            a = a + a
        return a

    assert bindings("add(x, -x, *rest) => x", lambda a, b: [s := a + b, s * s, s + -a][-1]) == [{"x": 0, "rest": (1,)}]
    assert not bindings("add(x, -x, *rest) => x", doubling)


def test_a_symbol_may_stand_for_a_bracketed_sum():
    assert bindings("log(1+x) => log1p(x)", lambda a, b: E.log(a + b + 1)) == [{"x": 2}]


def test_simplify_merges_duplicates_folds_constants_and_repeats_until_stable():
    def function(x):
        one = x.builder.constant(3, "float32") - 2
        E.sin(x)
        return E.exp(x * one) + E.exp(E.neg(-(x + 0))), x * 1

    tracker, handle = simplified(function, ROW)
    assert ops(tracker, handle) == ["exp", "add", "tuple"]
    assert_array_equal(E.run(tracker, handle, ROW), [2 * np.exp(ROW), ROW])


def test_simplify_reaches_callees_and_keeps_unused_parameters():
    tracker, inner = built(lambda x, y: x * 1, ROW, ROW)
    outer = built(lambda x: x.builder.call(inner, x, x), ROW, tracker=tracker)[1]
    module = tracker.lower(E.simplify(tracker, outer))
    assert [each.op for each in module.programs[0].instructions] == ["parameter", "parameter"]
    assert_array_equal(E.Executable(module)(ROW), ROW)


def test_the_smallest_replacement_wins_then_rule_order():
    assert ops(*simplified(E.exp, ROW, rules="exp(x) => sin(cos(x))\nexp(x) => tanh(x)\nexp(x) => abs(x)")) == ["tanh"]


def test_rules_that_never_settle_stop_at_the_pass_limit():
    assert ops(*simplified(E.exp, ROW, rules="exp(x) => sin(exp(x))", max_passes=3)) == ["exp", "sin", "sin", "sin"]


def test_a_conversion_keeps_shape_dtype_and_source_line():
    def function(x, y):
        return x * y * 0

    tracker, handle = simplified(function, np.int32([1]), GRID, rules=E.builtin_rules("algebra"))
    assert ops(tracker, handle) == ["broadcast"]
    assert tracker.signature(handle).result == E.shape((2, 2), "float64")
    assert {each.metadata.source_line for each in tracker.instructions(handle)[2:]} == {
        function.__code__.co_firstlineno + 1
    }
    tracker, handle = simplified(lambda x: x / 1, np.int32([1]))
    assert E.run(tracker, handle, np.int32([1])).dtype == "float64"


def test_a_replacement_that_cannot_keep_the_shape_is_declined():
    assert ops(*simplified(E.sum, ROW, rules="sum(x) => x")) == ["sum"]


def test_a_conversion_leaves_intermediates_that_others_use():
    tracker, handle = simplified(lambda x: (E.log(y := 1 + x), y), ROW, rules="log(1+x) => log1p(x)")
    assert ops(tracker, handle) == ["add", "log1p", "tuple"]


@pytest.mark.parametrize("function", [lambda x: x * 0, lambda x: x - x, lambda x: x + -x, lambda x: x / x])
def test_rules_that_hide_a_nan_are_opt_in(function):
    infinity = np.float32([np.inf])
    assert np.isnan(E.run(*simplified(function, infinity), infinity))
    assert np.isfinite(E.run(*simplified(function, infinity, rules=E.builtin_rules("algebra")), infinity))


def test_an_op_that_makes_an_infinity_from_constants_is_not_folded_away():
    assert ops(*simplified(lambda x: x + x.builder.log(0.0), ROW)) == ["log", "add"]


def test_a_long_chain_builds_differentiates_matches_and_runs_without_recursion():
    def chain(x):
        total = x
        for _ in range(3000):
            total = total + x * 1
        return total

    tracker, handle = built(chain, 1.0)
    assert E.run(tracker, E.simplify(tracker, E.differentiate(tracker, handle, 0)), 1.0) == 3001
    assert E.run(tracker, E.simplify(tracker, handle, E.builtin_rules("algebra")), 1.0) == 3001
    assert E.grad(chain)(1.0).item() == 3001
