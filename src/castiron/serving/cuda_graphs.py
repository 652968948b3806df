"""Runs a Program with piecewise CUDA graphs, and splits it again when a run shows that something can't be captured."""

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from castiron.compat import cuda_graphs
from castiron.ir.program import Program
from castiron.ir.target import Target
from castiron.options import Options
from castiron.runtime.encode import Tables
from castiron.runtime.executable import Build, Executable
from castiron.runtime.native import Binding
from castiron.serving.arena import Arena
from castiron.serving.pieces import Cut, cut
from castiron.serving.placer import Placer
from castiron.serving.training import Training
from castiron.serving.uncapturable import CaptureFeedback
from castiron.targets.binary import Store

# By GPU and replay stream. Graphs on one stream never run concurrently, so they can share their temporaries.
_pools: weakref.WeakValueDictionary[tuple[int, int], cuda_graphs.GraphPool] = weakref.WeakValueDictionary()
_arenas: weakref.WeakValueDictionary[tuple[int, int], Arena] = weakref.WeakValueDictionary()


class _CaptureState:
    """What the runtime has reported so far. It survives when the program is split again."""

    def __init__(self) -> None:
        self.feedback = CaptureFeedback()
        self.pools: set[cuda_graphs.GraphPool] = set()
        self.sizes: set[int] = set()  # that have been captured
        self.has_emptied_cache = False


class GraphedExecutable:
    """Like an Executable, but replays CUDA graphs."""

    def __init__(
        self,
        program: Program,
        options: Options,
        targets: Mapping[str, Target],
        build: Build,
        store: Store | None,
        training: Training | None = None,
    ) -> None:
        self._cut: Callable[[CaptureFeedback], Cut] = partial(cut, program, options, targets, training)
        self._options, self._build, self._store, self._training = options, build, store, training
        self._state = _CaptureState()
        self._load(None)

    def _load(self, old: Executable | None) -> None:
        feedback = self._state.feedback
        plan = self._cut(feedback)
        capturer = partial(_Capturer, self._state, plan, self._options.capture_sizes)
        self.executable = Executable(plan.program, self._build, self._store, plan.pieces, capturer, old)
        run = self.executable.run
        self.placer = (
            Placer(self.executable, plan.pieces[0].device, self._training) if self._training and plan.pieces else None
        )
        self.cut, self._feedback, self._run = plan, feedback, partial(self.placer.run, _arenas) if self.placer else run

    def run(self, args: list[Any]) -> list[Any]:
        results = self._run(args)
        if (
            self._feedback is not self._state.feedback
        ):  # not left to the next call, which may be in the caller's capture
            self._load(self.executable)
        return results


class _Capturer:
    def __init__(self, state: _CaptureState, cut: Cut, sizes: Sequence[int], binding: Binding, tables: Tables) -> None:
        self._state, self._pieces, self._sizes, self._binding = state, cut.pieces, sizes, binding
        self._has_large_temporaries = cut.has_large_temporaries
        self._names = [host.name for host in tables.functions]
        self._open: dict[int, contextlib.ExitStack] = {}

    def begin(self, gpu: int, stream: int) -> int:
        pool = _pools.get((gpu, stream))
        if pool is None:
            pool = _pools.setdefault((gpu, stream), cuda_graphs.GraphPool(gpu, self._binding.new_stream(gpu)))
        self._state.pools.add(pool)
        if not pool.lock.acquire(blocking=False):  # another thread is capturing
            return 0
        with contextlib.ExitStack() as stack:
            stack.callback(pool.lock.release)
            if self._has_large_temporaries and not self._state.has_emptied_cache:
                self._state.has_emptied_cache = True
                torch.cuda.empty_cache()  # of the warm-up run's temporaries, which the pool is about to take again
            stack.enter_context(pool.in_use())
            self._open[threading.get_ident()] = stack.pop_all()
        return pool.stream

    def end(self, size: int, error: BaseException | None, function: int) -> None:
        self._open.pop(threading.get_ident()).close()
        if error is None:
            self._show_progress(size)
            return
        if not isinstance(error, Exception):
            raise error
        problem, feedback = next(iter(str(error).splitlines()), type(error).__name__), self._state.feedback
        if function < 0 or isinstance(error, torch.OutOfMemoryError):
            message = f"castiron could not capture a CUDA graph, and goes on without it: {problem}"
        else:
            message = f"castiron could not capture {self._names[function]}, and runs it between CUDA graphs: {problem}"
            self._state.feedback = replace(feedback, refused={**feedback.refused, self._names[function]: problem})
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    def moved(self, piece: int, pinned: int, tensor: torch.Tensor) -> None:
        buffer, feedback = self._pieces[piece].pinned[pinned], self._state.feedback
        # Layers that share compiled code alternate their parameters, and each layer gets its own graph.
        if not isinstance(tensor, torch.nn.Parameter) and buffer not in feedback.moving:
            self._state.feedback = replace(feedback, moving=feedback.moving | {buffer})

    def _show_progress(self, size: int) -> None:
        done, stream = self._state.sizes, sys.stderr
        if size in done or size not in self._sizes or stream is None or stream.closed or not stream.isatty():
            return
        done.add(size)
        end = "\n" if len(done) == len(self._sizes) else "\r"
        print(
            f"\x1b[Kcastiron: CUDA graphs for {len(done)} of {len(self._sizes)} sizes", end=end, file=stream, flush=True
        )
