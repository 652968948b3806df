"""A compiled ATen graph, and how it is loaded and run."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from castiron.backends import backend_for
from castiron.cache.store import open_store
from castiron.compat.aot_wrapper import Boxed
from castiron.errors import SetupError
from castiron.ir.kernel import Kernel
from castiron.ir.operators import Host
from castiron.ir.program import Invoke, Program, all_steps
from castiron.ir.target import Target
from castiron.jit.autograd import AutogradAdapter
from castiron.jit.frozen import Frozen
from castiron.jit.machine import build, target_for
from castiron.jit.opaque_arguments import Passthrough, pass_through
from castiron.jit.size_dispatch import SizeDispatch
from castiron.options import Options
from castiron.plan.variant_fallback import build_with_fallback
from castiron.runtime.executable import Executable
from castiron.targets.binary import Binary, Store

if TYPE_CHECKING:  # a warm start imports this module, and none of the compiler
    from castiron.frontend.boundary import Boundary
    from castiron.pass_manager import PassRecord
    from castiron.serving.training import Training


@dataclass(frozen=True, eq=False)
class Code:
    """A program, with those of its kernels that have been built. It can be pickled."""

    program: Program
    boundary: "Boundary | None"
    options: Options
    targets: dict[str, Target]
    passthrough: Passthrough = ()
    prepare: Program | None = None  # under `freeze`, the work on the weights, whose results `program` takes as well
    binaries: dict[Kernel, Binary] = field(default_factory=dict)
    by_size: "SizeDispatch[Code] | None" = None
    autograd_adapter: AutogradAdapter | None = None
    passes: "tuple[PassRecord, ...]" = ()  # for a dump
    training: "Training | None" = None

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.options.cuda_graphs and any(backend_for(target).has_graphs for target in self.targets.values())

    @property
    def calls_pytorch(self) -> bool:
        programs = filter(None, (self.prepare, self.program))
        return (
            self.boundary is not None
            or any(isinstance(x, Invoke) and isinstance(x.operator, Host) for each in programs for x in all_steps(each))
            or (self.by_size is not None and any(code.calls_pytorch for code in self.by_size.codes.values()))
        )

    def _build(self, store: Store | None, kernels: Sequence[Kernel], device: str) -> list[Binary]:
        if missing := [kernel for kernel in kernels if kernel not in self.binaries]:
            self.binaries.update(zip(missing, build(missing, device, store), strict=True))
        return [self.binaries[kernel] for kernel in kernels]

    def load_all(self, store: Store | None, watch: Callable[["Code", Boxed], Boxed] | None = None) -> Boxed:
        """Like `load`, but each of `compile_sizes` runs its own code, and autograd may be the caller."""

        def load(code: Code) -> Boxed:
            run = code.load(store, self.training)
            return watch(code, run) if watch else run

        run = self.by_size.dispatch(load, load(self)) if self.by_size else load(self)
        return self.autograd_adapter(self.program, run) if self.autograd_adapter else run

    def load(self, store: Store | None, training: "Training | None" = None) -> Boxed:
        for device, wanted in self.targets.items():
            here = target_for(device)
            if not backend_for(here).can_run(wanted):
                raise SetupError(
                    f"This was compiled for {wanted.arch}, which {device} ({here.arch}) can't run. Compile it here."
                )
        plain = partial(Executable, build=partial(self._build, store), store=store)
        start: Callable[[Program], Any] = plain
        if self.uses_cuda_graphs:
            from castiron.serving.cuda_graphs import GraphedExecutable

            start = partial(
                GraphedExecutable, options=self.options, targets=self.targets, training=training, **plain.keywords
            )
        run: Boxed = build_with_fallback(self.program, start).run
        if self.prepare:
            run = Frozen(self.prepare, build_with_fallback(self.prepare, plain).run, run)
        run = partial(self.boundary.call, run) if self.boundary else run
        return partial(pass_through, self.passthrough, run) if self.passthrough else run


class Runner:
    """Compiles a graph on first use, so a backward that never runs is never compiled."""

    def __init__(self, make: Callable[[], tuple[Code | None, Boxed]], then: Callable[[], None] = lambda: None) -> None:
        self._pending: tuple[Callable[[], tuple[Code | None, Boxed]], Callable[[], None]] | None = make, then
        self._lock = threading.Lock()
        self.code: Code | None = None  # stays None if PyTorch runs the graph
        self.run: Boxed = lambda args: self.ready().run(args)

    def ready(self) -> "Runner":
        with self._lock:
            if self._pending is None:
                return self
            make, then = self._pending
            self.code, self.run = make()
            self._pending = None
        then()
        return self

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        return self.run(args)

    def __reduce__(self) -> tuple[object, ...]:
        if self.ready().code is None:
            raise TypeError("a graph that castiron leaves to PyTorch can't be saved")
        return _restored, (self.code,)


def _restored(code: Code) -> Runner:
    return Runner(lambda: (code, code.load_all(open_store())))
