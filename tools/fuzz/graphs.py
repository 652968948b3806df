"""Random Graphs of square integer matrices, dense with updates, shared bases and writes to inputs.

They need no tracing and have exact results, so they try many more schedules a second than programs in PyTorch do.
`python -m tools.fuzz.graphs FIRST LAST` runs a range of seeds.
"""

import random
import sys
from functools import partial

import torch

from castiron.cache.store import open_store
from castiron.interpret.graph import run_graph
from castiron.interpret.program import run_program
from castiron.ir.builder import Builder, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Graph, Input, Scan, Sort, Stored, Window
from castiron.ir.layout import axes
from castiron.ir.scalar import apply, const, guard, holds
from castiron.ir.text import show
from castiron.ir.verify import verify_graph, verify_program
from castiron.jit.machine import build, target_for
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.runtime.executable import Executable
from castiron.targets.cuda.features import named_target


class _Maker:
    def __init__(self, seed, size):
        self.random, self.size, self.builder = random.Random(seed), size, Builder()
        self.shape, self.layouts = (size, size), [(size, 1), (size, 1), (1, size)]
        self.inputs = [
            self.builder.add(Input(self.shape, DType.I64, "cpu", n, self.random.choice(self.layouts)))
            for n in range(self.random.randint(1, 3))
        ]
        self.nodes = list(self.inputs)

    def pick(self):
        return self.random.choice(self.nodes[-2:] if self.random.random() < 0.5 else self.nodes)

    def index(self, i, j):
        return apply("remainder", apply("abs", load(self.pick(), (i, j))), self.size)

    def read(self, i, j):
        node, last = self.pick(), self.size - 1
        ways = [lambda: load(node, (i, j))] * 7 + [
            lambda: load(node, (j, i)),
            lambda: load(node, (i, last - j)),
            lambda: load(node, (last - i, j)),
            lambda: load(node, (i, 0)),
            lambda: load(node, (0, j)),
            lambda: guard(holds(j - 1), load(node, (i, j - 1)), 7),
            lambda: load(node, (i, self.index(i, j))),
            lambda: load(node, (self.index(i, 0), j)),
            lambda: const(self.random.randrange(9), DType.I64),
        ]
        return self.random.choice(ways)()

    def value(self, i, j):
        first = self.read(i, j)
        op = self.random.choice([None, "add", "sub", "xor"])
        return apply(op, first, self.read(i, j)) if op else first

    def map(self):
        return self.builder.map(self.shape, lambda at: self.value(*at))

    def reduce(self):
        op, step = self.random.choice(["add", "max"]), self.random.choice([1, 1, -1])
        totals = self.builder.reduce(op, [self.size], [self.size], lambda i, j: self.value(*(i + j)[::step]))
        return self.builder.map(self.shape, lambda at: load(totals, at[::step][:1]) - self.read(*at))

    def sweep(self):
        body = self.value(*axes(self.shape))
        scan, sort = Scan(self.shape, DType.I64, "cpu", "add", body), partial(Sort, self.shape, DType.I64, "cpu", body)
        return self.builder.add(self.random.choice([scan, sort(False, False), sort(True, True)]))

    def matmul(self):
        i, j, k = axes((*self.shape, self.size))
        return self.builder.add(Contract(self.shape, DType.I64, "cpu", (self.size,), self.read(i, k), self.read(k, j)))

    def slice(self):
        extents = [self.random.choice([1, self.size - 1, self.size]) for _ in range(2)]
        starts = [self.random.randint(0, self.size - extent) for extent in extents]

        def target(at):
            return [start + index for start, index in zip(starts, at, strict=True)]

        source = self.random.choice([target, target, list])
        op = self.random.choice([None, None, "add"])
        return self.builder.update(self.pick(), extents, target, lambda at: self.value(*source(at)), op)

    def scatter(self):
        op = self.random.choice([None, "add", "max"])
        target = self.random.choice(
            [
                lambda at: (at[0], self.index(*at)),
                lambda at: (self.index(*at), at[1]),
                lambda at: (self.index(at[0], 0), at[1]),
            ]
        )
        mask = self.random.choice([None, lambda at: (self.read(*at) & 1).eq(0)])
        # Colliding writes may land in any order, so those that replace all write the same.
        value = (lambda at: self.value(*at)) if op else lambda at: const(-3, DType.I64)
        return self.builder.update(self.pick(), self.shape, target, value, op, mask)

    def graph(self):
        steps = [self.map, self.map, self.reduce, self.sweep, self.matmul, *[self.slice, self.scatter] * 2]
        for _ in range(self.random.randint(2, 9)):
            self.nodes.append(self.random.choice(steps)())
        outputs = tuple(Stored(self.pick(), self.random.choice(self.layouts)) for _ in range(self.random.randint(1, 2)))
        returns = tuple(Window(n, DType.I64, self.shape, output.strides) for n, output in enumerate(outputs))
        writes = [(target, self.pick()) for target in self.inputs if self.random.random() < 0.6]
        writes = tuple((target, value) for target, value in writes if value is not target)
        return self.builder.finish(Graph((), len(self.inputs), (), outputs, returns, writes))


def check(seed, machine):
    """`machine` is "interpreted-cpu", "interpreted-gpu", or "cpu" for generated code on larger matrices."""
    maker = _Maker(seed, (37, 130, 260)[seed % 3] if machine == "cpu" else (3, 5)[seed % 2])
    graph = maker.graph()
    verify_graph(graph)
    targets = {"cpu": named_target("sm_90", 4) if machine == "interpreted-gpu" else target_for("cpu")}
    program = compile_graph(graph, Options(), targets, donated=range(graph.arguments))
    verify_program(program, targets)

    def outcome(run):
        numbers = torch.Generator().manual_seed(seed)
        args = [torch.empty_strided(x.shape, x.strides, dtype=torch.int64) for x in maker.inputs]
        args = [arg.random_(-99, 99, generator=numbers) for arg in args]
        return list(run(list(args))), args

    run = partial(run_program, program, targets=targets)
    if machine == "cpu":
        run = Executable(program, partial(build, store=None), open_store())
    got, wanted = outcome(run), outcome(partial(run_graph, graph))
    torch.testing.assert_close(got, wanted, msg=lambda message: f"seed {seed}, {machine}: {message}\n{show(graph)}")


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        for machine in ("interpreted-cpu", "interpreted-gpu", *["cpu"] * (seed % 8 == 0)):
            try:
                check(seed, machine)
            except Exception as error:
                print(f"seed {seed}, {machine}: {type(error).__name__}: {error}", flush=True)
