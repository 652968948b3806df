"""The index algebra against brute force: whatever it builds or claims is checked at every point of a small world."""

import itertools
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from castiron.ir.index import (
    Call,
    Symbol,
    Var,
    below,
    ceildiv,
    coefficient,
    exact_quotient,
    floordiv,
    interval,
    is_size,
    maximum,
    minimum,
    modulo,
    nonnegative,
    recombine,
    substitute,
    terms_of,
    tighten,
)
from castiron.ir.layout import axes, dense_strides, is_dense, offset, span, unflatten

thorough = settings(max_examples=100, deadline=None, derandomize=True)

s, t, u, n = Symbol("s", 0), Symbol("t", 1), Symbol("u", 2, 4), Symbol("n", None)
i, j, k, m = Var("i", s * t), Var("j", t), Var("k", 4), Var("m", ceildiv(u + 9, 2))
RANGES = {s: (0, 1, 2, 3), t: (1, 2, 3), u: (2, 3, 4), n: (-5, -1, 0, 7), i: range(9), j: range(3), k: range(4)}
RANGES[m] = range(7)
WORLD = {leaf: np.array(v) for leaf, v in zip(RANGES, np.ix_(*map(list, RANGES.values())), strict=True)}


def divided(function):
    return lambda a, b: np.where(b == 0, 0, function(a, np.where(b == 0, 1, b)))


EXACT = {"+": np.add, "-": np.subtract, "*": np.multiply, "min": np.minimum, "max": np.maximum}
EXACT |= {"//": divided(np.floor_divide), "%": divided(np.mod)}
BUILD = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": minimum, "max": maximum}
BUILD |= {"//": floordiv, "%": modulo}


def value(index, world=WORLD):
    result = np.int64(0)
    for monomial, term in terms_of(index).items():
        for atom in monomial:
            is_call = isinstance(atom, Call)
            term = term * (EXACT[atom.op](value(atom.a, world), value(atom.b, world)) if is_call else world[atom])
        result = result + term
    return result


def defined(*indices, world=WORLD):
    """The points at which each loop variable has a value, and nothing with one is divided by zero."""
    points = np.True_
    for monomial in (monomial for index in indices for monomial in terms_of(index)):
        for atom in monomial:
            if isinstance(atom, Var):
                points = points & (world[atom] < value(atom.extent, world))
            elif isinstance(atom, Call):
                points = points & defined(atom.a, atom.b, world=world)
                if atom.op in ("//", "%") and not is_size(atom.a):
                    points = points & (value(atom.b, world) != 0)
    return points


def in_loops(index):
    points = np.True_
    for leaf in () if isinstance(index, int) else index.leaves:
        points = points & defined(leaf)
    return points


def holds(claim, where):
    return (claim | ~where).all()


def build(tree):
    """The index for a tree of operations, each of which is checked as it is made."""
    if not isinstance(tree, tuple):
        return tree
    op, a, b = tree[0], build(tree[1]), build(tree[2])
    result = BUILD[op](a, b)
    assert holds(value(result) == EXACT[op](value(a), value(b)), defined(Call(op, a, b))), f"{op} {a}, {b} = {result}"
    return result


sizes = st.sampled_from([2, 3, 4, 6, 8, 12, s, t, u, s * t, 2 * t, t * u, t + 1, u - 1, u // 2, (t + 1) // 2])
atoms = st.sampled_from([i, j, k, m, s, t, u, n]) | st.integers(-9, 9)
sums = st.sampled_from([4 * m + k, t * k + j, t * i + j, 4 * t * m + 4 * j + k, 3 - k, t - 1 - j, 2 * i + 1, s * t - 1])


def digits(x, a, b, c):
    low, middle, high = ("%", x, a), ("%", ("//", x, a), b), ("//", x, ("*", a, b))
    return "*", ("+", low, ("*", a, ("+", middle, ("*", high, c)))), c


def grow(trees):
    return st.one_of(
        st.tuples(st.sampled_from(["//", "%", "*"]), trees, sizes),
        st.tuples(st.sampled_from(["+", "-"]), trees, trees),
        st.tuples(st.sampled_from(list(BUILD)), trees, trees),
        st.builds(digits, trees, sizes, sizes, sizes | st.sampled_from([0, 1])),
    )


trees = st.recursive(atoms | sums, grow, max_leaves=6)


@thorough
@given(trees, trees)
def test_what_is_built_and_claimed_holds_everywhere(first, second):
    a, b = build(first), build(second)
    for index in (a, a - b, b - a, a * b - 1):
        values, inside = value(index), in_loops(index)
        low, high = interval(index)
        assert holds((low <= values) & (values <= high), inside)
        taken = np.broadcast_arrays(values, inside)
        taken = taken[0][taken[1]]
        assert not nonnegative(index - int(taken.min()) - 1) and not nonnegative(int(taken.max()) - 1 - index)
        assert holds((value(tighten(index)) >= 0) == (values >= 0), inside)
        assert holds(value(recombine(index)) == values, defined(index))
    assert pickle.loads(pickle.dumps(a)) == a


@thorough
@given(
    trees, st.sampled_from([(k, m % 4), (k, 3 - k), (j, i % t), (i, j + t * (k % s)), (m, j + k), (k, 2), (n, m - s)])
)
def test_substitution(tree, change):
    index, (old, new) = build(tree), change
    world = WORLD | {old: value(new)}
    where = defined(new) & defined(index, world=world)
    assert holds(value(substitute(index, {old: new})) == value(index, world), where)
    if (step := coefficient(index, k)) is not None:
        assert (value(index, WORLD | {k: WORLD[k] + 1}) - value(index) == value(step)).all()


@thorough
@given(trees, trees)
def test_exact_quotients(first, second):
    a, b = build(first), build(second)
    assert exact_quotient(a * b, b) == (None if b == 0 else a)
    quotient = exact_quotient(a, b)
    assert quotient is None or quotient * b == a


x = Var("x", 1000)


@pytest.mark.parametrize(
    "found, expected",
    [
        ((4 * m + k) // 4, m),
        ((t * k + j) % t, j),
        ((s * k) // s, k),
        (((s - 2) * k + Var("c", s - 2)) // (s - 2), k),
        ((i // s) % t, i // s),
        ((x // 4) // 3, x // 12),
        ((x % 12) % 4, x % 4),
        (recombine(x // 4 * 4 + x % 4), x),
        (recombine((x // 4 % 3) * 4 + x % 4), x % 12),
        (recombine((x // 4 * 4 + x % 4) // 6), x // 6),
        (recombine(x % 4 * 250 + x // 4), x % 4 * 250 + x // 4),
        (tighten(4 * m + k - 8), m - 2),
        (tighten(u + 8 - 2 * m), 0),
        (minimum(t * u, u), u),
        (maximum((t + 1) // 2 * u, u), (t + 1) // 2 * u),
        (below(x - 8 * (x // 8), 8), True),
    ],
)
def test_what_must_simplify(found, expected):
    assert found == expected


@pytest.mark.parametrize("shape", [(2, 3, 4), (s, t, u), (1, s, 1, 5), (t + 1, 3, u // 2, s), (7, 1, t, t, 2)])
def test_a_position_and_its_offset_undo_each_other(shape):
    strides = dense_strides(shape)
    flat = Var("flat", span(shape, strides))
    assert offset(unflatten(flat, shape), strides) == flat
    assert unflatten(offset(axes(shape), strides), shape) == axes(shape)


def test_spans():
    for shape, strides in itertools.product([(s, t), (s, 3), (1, u)], [(t, 1), (1, s), (0, 2), (2 * u, u)]):
        (a, b), (p, q) = map(value, shape), map(value, strides)
        assert (value(span(shape, strides)) == np.where(a * b > 0, 1 + (a - 1) * p + (b - 1) * q, 0)).all()
    assert is_dense((s, t, 1), (1, s, 99)) and not is_dense((s, t), (t + 1, 1))
