"""Splits a Program into pieces, each captured as one CUDA graph (piecewise CUDA graphs).

Whatever outlives a piece is allocated before the piece on every call. Only temporaries are in the graphs' own memory,
so all graphs can share it, and no call can overwrite what an earlier one returned. In training, placer.py says where
both kinds lie.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from castiron.ir.builder import Builder
from castiron.ir.index import Index, estimate
from castiron.ir.layout import span
from castiron.ir.operators import Host
from castiron.ir.program import NOTHING, Allocate, Buffer, Invoke, Launch, Program, Release, Require, Step, View
from castiron.ir.target import Target
from castiron.kernels.routine import Routine
from castiron.options import Options
from castiron.plan.horizontal_fusion import fuse_horizontally
from castiron.plan.launches import RoutineKey, bind_kernels, build_kernels, distinct_jobs
from castiron.plan.memory import buffers_of, root_of, size_of
from castiron.plan.requests import copy_request, launch_of
from castiron.runtime.piece import Piece
from castiron.schedule.jobs import Slot
from castiron.serving.out_variants import convolution_into
from castiron.serving.training import Training
from castiron.serving.uncapturable import CaptureFeedback, Gap, can_copy_result, draws_a_seed, gap_at

_KEPT = 128  # graphs for one piece, beyond those that capture_sizes asks for
_PATIENCE = 64  # layers that share compiled code each bring their own addresses before any is replayed
_LARGE = 4 << 20  # bytes


@dataclass(frozen=True)
class Cut:
    program: Program  # does the same as the one that was cut
    pieces: tuple[Piece, ...]
    gaps: tuple[Gap, ...]
    has_large_temporaries: bool  # that come from PyTorch's allocator, which caches those of a warm-up run


def dynamic_size(program: Program) -> Index | None:
    """The size that `capture_sizes` and `compile_sizes` refer to: the first dynamic one among the tensor arguments."""
    symbols = {binding.symbol for binding in program.bindings}
    sizes = (size for _, buffer in sorted(program.inputs.items()) for size in program.buffers[buffer].shape)
    return next((size for size in sizes if size in symbols), None)


def cut(
    program: Program,
    options: Options,
    targets: Mapping[str, Target],
    training: Training | None = None,
    feedback: CaptureFeedback | None = None,
) -> Cut:
    return _Cutter(program, options, targets, training, feedback or CaptureFeedback()).cut()


@dataclass(frozen=True)
class _OnDevice:
    """Outside a capture, some of attention's scalar results are on the CPU."""

    function: Callable[..., Sequence[Any]]
    device: str

    def __call__(self, *values: Any) -> Sequence[Any]:
        return [x if x.ndim else x.to(self.device) for x in self.function(*values)]


@dataclass
class _Run:
    """Consecutive steps that can all be captured."""

    device: str | None = None
    before: list[Step] = field(default_factory=list)  # host work that doesn't depend on them, and so runs first
    steps: list[Step] = field(default_factory=list)
    touched: set[int] = field(default_factory=set)


class _Cutter:
    def __init__(
        self,
        program: Program,
        options: Options,
        targets: Mapping[str, Target],
        training: Training | None,
        feedback: CaptureFeedback,
    ) -> None:
        self._program, self._options, self._feedback = program, options, feedback
        self._buffers = list(program.buffers)
        self._placed = training.placeable(program) if training else set()
        self._has_large_temporaries = False
        self._nodes = Builder()
        self._targets = targets
        self._routines: dict[RoutineKey, Routine] = {}
        self._steps: list[Step] = []
        self._pieces: list[Piece] = []

    def cut(self) -> Cut:
        program = self._program
        gaps = {
            n: gap
            for n, step in enumerate(program.steps)
            if (gap := gap_at(program, step, self._options, self._feedback))
        }
        while uncopyable := self._uncopyable_results(gaps):
            gaps |= uncopyable
        for run, between in self._runs(gaps):
            self._steps += run.before
            self._write(run)
            self._steps += between
        program = replace(program, buffers=tuple(self._buffers), steps=tuple(self._steps))
        return Cut(
            program, tuple(self._pieces), tuple(gap for _, gap in sorted(gaps.items())), self._has_large_temporaries
        )

    def _add(self, buffer: Buffer) -> int:
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def _bytes(self, numbers: Iterable[int]) -> int:
        return sum(estimate(size_of(self._buffers[number])) for number in numbers)

    def _roots(self, step: Step) -> set[int]:
        """The tensors that a step uses, with a workspace for its parts."""
        used = [step.buffer] if isinstance(step, Allocate | Release) else buffers_of(step)
        return {root_of(self._buffers, number) for number in used}

    def _runs(self, gaps: Mapping[int, Gap]) -> Iterator[tuple[_Run, list[Step]]]:
        """Each run, and the step that ends it if there is one."""
        run = _Run()
        for number, step in enumerate(self._program.steps):
            roots = self._roots(step)
            devices = {self._buffers[root].device for root in roots}
            if number in gaps:
                if _can_go_first(step) and not roots & run.touched:
                    run.before.append(step)
                else:
                    yield run, [step]
                    run = _Run()
            elif isinstance(step, Require) or (isinstance(step, Allocate) and devices == {"cpu"}):
                run.before.append(step)  # nothing may move ahead of the check of a size that it uses
            else:
                if isinstance(step, Launch | Invoke):
                    device = step.device if isinstance(step, Launch) else min(devices)  # a check may use no buffer
                    if run.device not in (None, device):
                        yield run, []
                        run = _Run()
                    run.device = device
                run.steps.append(step)
                run.touched |= roots
        yield run, []

    def _uncopyable_results(self, gaps: Mapping[int, Gap]) -> dict[int, Gap]:
        """Calls that would be in a piece, with a result that outlives it and shouldn't be copied."""
        numbers = {id(step): number for number, step in enumerate(self._program.steps)}
        found = {}
        for run, _ in self._runs(gaps):
            released = {step.buffer for step in run.steps if isinstance(step, Release)}
            for step in run.steps:
                if not isinstance(step, Invoke) or self._into(step):
                    continue
                kept = (n for n in set(step.results) - released if n is not None)
                if not all(can_copy_result(self._program, step, n, n in self._placed) for n in kept):
                    reason = "one of its results outlives the graph, and copying it would cost more"
                    found[numbers[id(step)]] = Gap(step.operator.name, reason, step.origin)
        return found

    def _into(self, step: Invoke) -> Host | None:
        """The operator's `out=` variant, if it has one and the result's address is likely to be stable."""
        assert isinstance(step.operator, Host)
        into = getattr(step.operator.function, "into", None)
        if into is None and len(step.results) == 1 and step.results[0] in self._placed:
            into = convolution_into(step.operator.function)
        if into is None or step.results[0] in self._feedback.moving:
            return None
        return replace(step.operator, function=into)

    def _write(self, run: _Run) -> None:
        work = [step for step in run.steps if isinstance(step, Launch | Invoke)]
        if run.device is None or (len(work) == 1 and isinstance(work[0], Launch)):  # a graph would be no quicker
            self._steps += run.steps
            return
        made = {step.buffer for step in run.steps if isinstance(step, Allocate)}
        made |= {n for step in work if isinstance(step, Invoke) for n in step.results if n is not None}
        released = {step.buffer for step in run.steps if isinstance(step, Release)}
        outliving, outer = made - released, len(self._buffers)
        body = self._body(run.steps, outliving, made & released)
        allocated = {step.buffer for step in body if isinstance(step, Allocate)}
        pooled = {step.buffer for step in body if isinstance(step, Release)} - (allocated & self._placed)
        self._has_large_temporaries |= any(self._bytes([number]) >= _LARGE for number in pooled)
        pinned = {root for step in body if isinstance(step, Invoke) for root in self._roots(step)}
        used = {root for step in body for root in self._roots(step) if root < outer} - (made & released)
        size = dynamic_size(self._program)
        allowed = () if size is None else self._options.capture_sizes
        # Pinned ones go first: a result that the caller holds on to, such as a loss, then doesn't displace them.
        self._steps += map(Allocate, sorted(outliving, key=lambda number: (number not in pinned, number)))
        start, kept = len(self._steps), _KEPT + 4 * len(allowed)
        self._steps += body
        lists = tuple(sorted(used & pinned)), tuple(sorted(used - pinned))
        self._pieces.append(Piece(start, len(self._steps), run.device, *lists, kept, _PATIENCE, size or 0, allowed))
        self._steps += map(Release, sorted(released - made))

    def _body(self, steps: Sequence[Step], outliving: set[int], temporary: set[int]) -> list[Step]:
        body: list[Step] = []
        stand_ins: dict[int, int] = {}  # for results that are copied out later, many in one launch
        for step in steps:
            if isinstance(step, Launch):
                body.append(replace(step, buffers=tuple(stand_ins.get(n, n) for n in step.buffers)))
            elif isinstance(step, Invoke):
                body += self._call(step, outliving, temporary, stand_ins)
                if self._bytes(placed := sorted(stand_ins.keys() & self._placed)) >= _LARGE:
                    body += self._copy_out({number: stand_ins.pop(number) for number in placed})
            elif not isinstance(step, Allocate | Release) or step.buffer in temporary:
                body.append(step)
        return body + self._copy_out(stand_ins)

    def _copy_out(self, stand_ins: Mapping[int, int]) -> list[Step]:
        return [*self._copies({new: old for old, new in stand_ins.items()}), *map(Release, stand_ins.values())]

    def _call(self, step: Invoke, outliving: set[int], temporary: set[int], stand_ins: dict[int, int]) -> list[Step]:
        host = step.operator
        assert isinstance(host, Host)
        moving = {view.buffer for view in step.operands} & self._feedback.moving - temporary - set(stand_ins)
        staged = {number: self._add(self._buffers[number]) for number in sorted(moving)}
        operands = tuple(replace(x, buffer=(stand_ins | staged).get(x.buffer, x.buffer)) for x in step.operands)
        step, kept = replace(step, operands=operands), [n for n in step.results if n in outliving]
        allocated = list(staged.values())
        if (wanted := [n for n in step.results if n in outliving or n in self._placed]) and (into := self._into(step)):
            result = self._buffers[wanted[0]]
            allocated += [] if kept else wanted
            whole = View(wanted[0], result.dtype, result.shape, result.strides)
            step = replace(step, operator=into, operands=(whole, *operands), results=())
        elif kept:
            stand_ins |= {number: self._add(self._buffers[number]) for number in kept}
            if host.kind == "library" and not all(self._buffers[number].shape for number in kept):
                host = replace(host, function=_OnDevice(host.function, self._buffers[kept[0]].device))
            results = tuple(None if n is None else stand_ins.get(n, n) for n in step.results)
            step = replace(step, operator=host, results=results)
        return [*map(Allocate, allocated), *self._copies(staged), step, *map(Release, staged.values())]

    def _copies(self, pairs: Mapping[int, int]) -> tuple[Step, ...]:
        """From each key to its value, which has the same layout."""
        requests = []
        for source, to in pairs.items():
            buffer = self._buffers[source]
            slot = Slot(buffer.dtype, (span(buffer.shape, buffer.strides),), (1,))
            if 0 not in slot.shape:
                requests.append(copy_request(self._nodes, slot, slot, buffer.device, (source, to)))
        alive = replace(NOTHING, inputs=dict(enumerate((*pairs, *pairs.values()))), buffers=tuple(self._buffers))
        copies = fuse_horizontally(replace(alive, steps=tuple(map(launch_of, requests))), self._targets)
        new = {key: launch for key, launch in distinct_jobs(copies).items() if key not in self._routines}
        self._routines |= build_kernels(new, {}, self._targets, self._options, lambda routine, device: None)
        return bind_kernels(copies, self._routines).steps  # a copy has no temporaries


def _can_go_first(step: Step) -> bool:
    """Whether the step can be hoisted, because only its data dependencies order it."""
    if isinstance(step, Invoke) and isinstance(step.operator, Host):
        return step.operator.kind == "transfer" or draws_a_seed(step)
    return isinstance(step, Launch) and step.device == "cpu"
