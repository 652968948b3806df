"""Grows a random program line by line, running each line to see that PyTorch takes it."""

import math
import warnings

import torch

from .case import Case, finds_sizes, names_in, namespace
from .operators import FAMILIES, WEIGHTS, WRITES

SMALL, MEDIUM, LARGE = (2, 2, 3, 3, 4, 5, 6, 7, 8, 9), (12, 16, 17, 24, 31, 32, 33, 64, 100), (257, 1024, 4099, 70001)
FLOATS = ("float32", "float32", "float32", "float32", "float64", "bfloat16", "float16")
DTYPES = (*FLOATS, "int64", "int64", "int32", "int16", "int8", "uint8", "bool")
LAYOUTS = ("dense",) * 6 + ("reversed", "reversed", "rotated", "stepped", "padded", "shifted", "broadcast")
MOST_ELEMENTS = 400_000


def generate(random, static=False):
    """A Case, decided by the `random.Random` alone.

    A `static` one is quick to trace: it has no symbolic sizes, and seldom gradients.
    """
    with warnings.catch_warnings(action="ignore"):
        return _Program(random, static).grow()


def _sizes(random):
    while True:
        pools = random.choices([(0, 1, 1, 1), SMALL, MEDIUM, LARGE], [1, 7, 4, 1], k=3)
        a, b, c = map(random.choice, pools)
        sizes = random.choice([(a, b, c), (a, b, c), (a, a, c), (a, b, b), (a, a, a)])  # equal ones let more lines fit
        if math.prod(size or 1 for size in sizes) < MOST_ELEMENTS:
            return sizes


class _Program:
    def __init__(self, random, static):
        self.random, self.static = random, static
        self.sizes = tuple(_sizes(random) for _ in range(1 + (random.random() < 0.2 and not static)))
        self.gradients = random.random() < (0.04 if static else 0.15)
        # Each program favours a few families, so that some are all views and writes, and others all reductions.
        self.weights = [weight * random.choice([0.05, 0.05, 1, 1, 4]) for weight in WEIGHTS]
        self.dtypes = FLOATS if self.gradients else random.choice([DTYPES, DTYPES, ("float32",), DTYPES[-7:]])
        self.scopes = [namespace(sizes) for sizes in self.sizes]
        self.setup, self.body, self.values = [], [], []

    def grow(self):
        random = self.random
        for _ in range(random.randint(1, 3)):
            rank = random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4])
            names = (
                ["a", "b", "c", random.choice("123")][:rank] if random.random() < 0.7 else random.sample("abc1", rank)
            )
            self.values.append(self.new_input(names, random.choice(self.dtypes)))
        if random.random() < 0.15:
            self.attempt(random.choice(["{x}", "{x}[{at}1:]", "{x}.transpose({d}, {e})", "{x}[{at}0]"]), alias=True)
        costly = self.gradients or len(self.sizes) > 1  # to trace
        length = random.choice([2, 4, 4, 6, 8, 12] if costly else [3, 6, 6, 10, 10, 15, 20, 30])
        for _ in range(4 * length):
            family = random.choices(FAMILIES, self.weights)[0]
            if len(self.body) < length:
                self.attempt(random.choice(family), writes=family is WRITES)
        read = {name for line in self.body for name in names_in(line)[1:]}
        returns = [name for name in self.values if random.random() < (0.1 if name in read or name[0] == "x" else 0.9)]
        lines = [*self.setup, *self.body, f"return [{', '.join(returns or self.values[-1:])}]"]
        return Case("\n".join(lines), self.sizes, self.gradients)

    def tensor(self, name):
        return self.scopes[0][name]

    def new_input(self, shape, dtype):
        name, random = f"x{len(self.setup)}", self.random
        odd, layout = random.random() < 0.15, random.choice(LAYOUTS)
        more = ", odd=True" * odd + f", layout={layout!r}" * (layout != "dense")
        self.setup.append(f"{name} = data([{', '.join(shape)}], {dtype!r}, {random.randrange(100)}{more})")
        for scope in self.scopes:
            exec(self.setup[-1], scope)
        return name

    def shape_of(self, name):
        """In terms of a, b and c. A size that they don't give is 1."""
        known = dict(zip(zip(*self.sizes, strict=True), "abc", strict=True))
        columns = zip(*(scope[name].shape for scope in self.scopes), strict=False)
        return [known.get(column) or str(column[0] if len(set(column)) == 1 else 1) for column in columns]

    def attempt(self, template, writes=False, alias=False):
        inputs = len(self.setup)
        name = f"x{inputs}" if alias else f"v{len(self.body)}"
        try:
            operands = _Operands(self, writes)
            line = ("" if writes else f"{name} = ") + template.format_map(operands)
            if self.static and finds_sizes(line):
                raise ValueError("a size comes from data")
            for scope in self.scopes:
                if self.tensor(operands["x"]).numel() > 2000 and _may_explode(template, scope[operands["x"]]):
                    raise ValueError("too large")
                exec(line, scope)
                if not writes and (scope[name].numel() > MOST_ELEMENTS or scope[name].dim() > 5):
                    raise ValueError("too large")
            if len({0 if writes else scope[name].dim() for scope in self.scopes}) > 1:
                raise ValueError("the rank depends on the sizes")
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
            del self.setup[inputs:]
            return
        (self.setup if alias else self.body).append(line)
        self.values += [] if writes else [name]


def _may_explode(template, tensor):
    return (
        any(word in template for word in ("mT @", "@ {s}", "diag_embed", "+ {x}.sum", "arange({x}"))
        and max(tensor.shape) > 600
    )


class _Operands(dict):
    """Chooses each field of a template when it's first asked for."""

    def __init__(self, program, writes):
        self.program, self.random = program, program.random
        values = [name for name in program.values if not (writes and program.gradients and name[0] == "x")]
        self["x"] = self.random.choice(values[-2:] if self.random.random() < (0.3 if writes else 0.6) else values)
        self.x = program.tensor(self["x"])
        self.dtype = str(self.x.dtype).removeprefix("torch.")
        self.dims = self.random.sample(range(self.x.dim()), self.x.dim())

    def __missing__(self, key):
        self[key] = self.choose(key)
        return self[key]

    def existing(self, fits):
        program = self.program
        names = [
            name for name in program.values if all(fits(scope[name], scope[self["x"]]) for scope in program.scopes)
        ]
        others = [name for name in names if name != self["x"]]
        return (
            self.random.choice(names if self.random.random() < 0.2 else others)
            if others and self.random.random() < 0.8
            else None
        )

    def rearranged(self):
        """Sometimes, the elements of x at other places: what fusion and updates in place must not take for x itself."""
        if self.random.random() < 0.8 or not self.dims:
            return None
        x, d = self["x"], self.random.choice(self.dims)
        forms = [f"{x}.flip({d})", f"{x}.roll(1, {d})", f"{x}.narrow({d}, -1, 1).clone().expand_as({x})"]
        return self.random.choice([*forms, f"{x}.transpose(0, -1).clone().reshape({x}.shape)"])

    def choose(self, key):
        random, program, x = self.random, self.program, self["x"]
        shape = program.shape_of(x)
        match key:
            case "f":
                return x if self.x.is_floating_point() else f"{x}.float()"
            case "y" | "z":
                shape = [size if random.random() < 0.7 else "1" for size in shape][random.choice([0, 0, 1]) :]
                dtype = self.dtype if random.random() < 0.7 else random.choice(program.dtypes)
                return self.rearranged() or self.existing(_broadcasts) or program.new_input(shape, dtype)
            case "s":
                same = self.existing(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype))
                return self.rearranged() or same or program.new_input(shape, self.dtype)
            case "w":
                return random.choice(program.values)
            case "M":
                return program.new_input([shape[-1], random.choice(["1", "5", "32"])], self.dtype)
            case "V":
                return program.new_input([shape[-1]], self.dtype)
            case "m":
                return f"({random.choice([x, self['z']])} > {random.randint(-1, 2)})"
            case "i" | "r":
                wanted = shape if key == "i" else [random.choice(["a", "b", "c", "3"])]
                found = self.existing(
                    lambda a, b: a.dtype is torch.int64 and (a.shape == b.shape if key == "i" else a.dim() == 1)
                )
                return f"({found or program.new_input(wanted, 'int64')} * 37 % {self['n']})"
            case "p":
                return f"{program.new_input([shape[self['d']]], 'int64')}.argsort(stable=True)"
            case "d" | "e":
                return self.dims[key == "e"]
            case "ds":
                return tuple(self.dims[: random.choice([1, 1, 2, 3])]) or self["d"]
            case "order":
                return self.dims
            case "at":
                return ":, " * self["d"]
            case "n":
                return f"{x}.shape[{self['d']}]"
            case "t":
                return f"torch.{random.choice(FLOATS if self.x.is_floating_point() else DTYPES)}"
        choices = {"k": (1, 2, 2, 3, 4), "j": (-3, -2, -1, 0, 1, 1, 2, 3), "q": (False, True)}
        return random.choice(choices.get(key, (0, 1, 1.0, 0.0, 2, -1, 0.5, -1.5, 0.1, 100)))


def _broadcasts(a, b):
    pairs = list(zip(reversed(a.shape), reversed(b.shape), strict=False))
    size = a.numel() * b.numel() // max(math.prod(min(pair) for pair in pairs), 1)
    return size <= MOST_ELEMENTS and all(p == q or 1 in (p, q) for p, q in pairs)
