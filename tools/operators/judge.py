"""Runs one case, and says whether castiron agrees with eager."""

import traceback
import warnings
from functools import partial

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import castiron.jit.backend  # noqa: F401
from castiron.errors import CastironError
from castiron.frontend.boundary import boundary_of
from castiron.frontend.lower import UnsupportedGraph, lower_graph
from castiron.frontend.randomness import functionalize_random
from castiron.frontend.stride_corrections import stride_corrections
from castiron.interpret.graph import run_graph
from castiron.interpret.program import run_program
from castiron.ir.graph import Call
from castiron.ir.program import Invoke, all_steps
from castiron.ir.verify import verify_graph
from castiron.jit.aten import lowering_targets
from castiron.jit.compile import compile_captured
from castiron.jit.partition import partition
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.targets.cuda.features import named_target

from .samples import Case

TOLERANCES = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float64: 1e-7, torch.complex128: 1e-7}
WHOLE_GRAPH = "the whole graph"


class _NoticesRandomness(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op)
        return op(*args, **kwargs or {})


def _copy(tensor: torch.Tensor, case: Case, precise: bool) -> torch.Tensor:
    """With the same strides, and the same memory around it."""
    dtype = torch.promote_types(tensor.dtype, torch.float64) if precise and _inexact(tensor) else tensor.dtype
    memory = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    copy = memory.to(dtype, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.detach().requires_grad_(case.gradient and tensor.requires_grad)


def observe(function, case: Case, precise: bool = False) -> list:
    """The results, the gradients, and the inputs afterwards."""
    tensors = [_copy(tensor, case, precise) for tensor in case.tensors]
    results = tree_leaves(function(*tensors))
    roots = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    wrt = [tensor for tensor in tensors if tensor.requires_grad]
    if roots and wrt:
        weights = [((torch.arange(x.numel()) * 5 % 13 + 2) / 8).view(x.shape).to(x.device, x.dtype) for x in roots]
        results += torch.autograd.grad(roots, wrt, weights, allow_unused=True, materialize_grads=True)
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in (*results, *tensors)]


def _difference(got: list, want: list, precise, definite: int) -> str | None:
    """Only the first `definite` results have values that must agree."""
    if len(got) != len(want):
        return f"{len(got)} results, but eager has {len(want)}"
    coarsest = max([TOLERANCES.get(x.dtype, 1e-4) for x in want if torch.is_tensor(x) and _inexact(x)], default=1e-4)
    for n, (a, b) in enumerate(zip(got, want, strict=True)):
        if n >= definite and torch.is_tensor(a) and torch.is_tensor(b):
            a, b = torch.zeros_like(a), torch.zeros_like(b)
        tolerance = coarsest if _inexact(b) else 0
        try:
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            if not (tolerance and torch.is_tensor(a) and _as_accurate(a, b, precise(n), tolerance)):
                return f"result {n}: {' '.join(str(error).split())}"
    return None


def _inexact(x) -> bool:
    return isinstance(x, float | complex) or (torch.is_tensor(x) and (x.is_floating_point() or x.is_complex()))


def _as_accurate(got: torch.Tensor, eager: torch.Tensor, truth: torch.Tensor | None, tolerance: float) -> bool:
    """Whether a result that differs from eager's is about as near to float64's."""
    if truth is None or (got.shape, got.dtype) != (eager.shape, eager.dtype) or truth.shape != got.shape:
        return False
    ours, theirs = ((x.to(truth.dtype) - truth).abs().nan_to_num(torch.inf, torch.inf) for x in (got, eager))
    allowed = 3 * theirs[theirs.isfinite()].amax() if theirs.isfinite().any() else 0
    same = torch.isclose(got, eager, tolerance, tolerance, equal_nan=True)
    near = torch.isclose(got.to(truth.dtype), truth, tolerance, tolerance, equal_nan=True)
    return bool((same | near | (ours <= allowed)).all())


def _divides_by_zero(case: Case) -> bool:
    """With integers, which a GPU does without an error, and with a result that CUDA leaves undefined."""
    try:
        case.function(*(_copy(tensor, case, False).cpu() for tensor in case.tensors))
    except Exception as error:
        return "ZeroDivisionError" in str(error)
    return False


def _falls_back(operator, origin) -> bool:
    """Eager has taken the call, so one that castiron expects it to refuse counts too."""
    return operator.kind == "fallback" or bool(origin and origin.refusal)


def _compiled(case: Case, fallbacks: set[str] | None):
    def watch(role, gm, code, run):
        calls = [step for step in all_steps(code.program) if isinstance(step, Invoke)] if code else []
        fallbacks.update(
            [x.operator.name for x in calls if _falls_back(x.operator, x.origin)] if code else [WHOLE_GRAPH]
        )
        return run

    torch.compiler.reset()
    backend = "aot_eager" if fallbacks is None else lambda gm, inputs: compile_captured(gm, inputs, Options(), watch)
    return torch.compile(case.function, backend=backend, fullgraph=True, dynamic=case.dynamic)


def _with_dtype_of(x, traced):
    return x.to(traced.dtype) if torch.is_tensor(x) and torch.is_tensor(traced) else x


def _interpreted(case: Case, fallbacks: set[str] | None, emulator=None):
    settings = {"dynamic": case.dynamic, "keep_inference_input_mutations": True}
    if fallbacks is None:
        return aot_function(case.function, lambda gm, inputs: make_boxed_func(gm), **settings)

    settings["decompositions"] = stride_corrections()
    options = Options(libraries=not emulator)

    def compiler(gm, inputs):
        targets = {"cpu": named_target("sm_90")} if emulator else lowering_targets(gm)
        try:
            graph, boundary = lower_graph(gm, inputs, options, targets), boundary_of(gm)
        except UnsupportedGraph:
            fallbacks.add(WHOLE_GRAPH)
            return make_boxed_func(gm)
        verify_graph(graph)
        calls = (node for node in graph.nodes if isinstance(node, Call))
        fallbacks.update(x.operator.name for x in calls if _falls_back(x.operator, graph.origins.get(x)))
        run = partial(run_graph, graph)
        if emulator:
            run = emulator.in_use()(partial(run_program, compile_graph(graph, options, targets), targets=targets))
        run = partial(boundary.call, run) if boundary else run
        # As in a compiled backward, a gradient gets the dtype that it was traced with.
        traced = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
        return make_boxed_func(lambda *args: run(list(map(_with_dtype_of, args, traced))))

    def seeded(then):
        def step(gm, *args, **kwargs):
            functionalize_random(gm)
            return then(gm, *args, **kwargs)

        return step

    return aot_function(
        case.function, compiler, None, seeded(partition), inference_compiler=seeded(compiler), **settings
    )


def _judge_refusal(case: Case, refusal: Exception, compiles: bool) -> dict:
    """castiron must give an error too, and not one that blames itself."""
    try:
        case.function(*(_copy(tensor, case, False) for tensor in case.tensors))
        return {"verdict": "skipped"}  # only the gradient was refused
    except Exception:
        if not compiles:
            return {"verdict": "skipped"}

    def error_from(backend: str) -> Exception | None:
        torch.compiler.reset()
        try:
            torch.compile(case.function, backend=backend)(*(_copy(tensor, case, False) for tensor in case.tensors))
        except Exception as error:
            return error
        return None

    if isinstance(error := error_from("castiron"), BackendCompilerFailed | CastironError):
        return {"verdict": "crash", "detail": f"Error: {str(getattr(error, 'inner_exception', error))[:300]!r}"}
    if error is None and error_from("eager"):  # or else Dynamo has lost the error
        return {"verdict": "wrong", "detail": f"a result, where eager raises {refusal!r}"}
    return {"verdict": "right" if error else "skipped"}


def is_gpu_lost() -> bool:
    """Eager rejects some calls by a device-side assertion, after which this process can't use the GPU."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def judge(case: Case, interpret: bool, emulator=None) -> dict:
    """The verdict is "right", "wrong", "crash", or "skipped" where PyTorch's own aot_eager doesn't match eager."""
    build = partial(_interpreted, emulator=emulator) if interpret or emulator else _compiled
    fallbacks, randomness = set(), _NoticesRandomness()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            want = observe(case.function, case)
            with randomness:
                case.function(*(_copy(tensor, case, False) for tensor in case.tensors))
            if is_gpu_lost():
                return {"case": case.label, "verdict": "skipped"}
        except Exception as refusal:
            if is_gpu_lost():
                return {"case": case.label, "verdict": "skipped"}
            return {"case": case.label, "fallbacks": [], **_judge_refusal(case, refusal, build is _compiled)}

        def precise(n: int):
            try:
                return observe(case.function, case, precise=True)[n]
            except Exception:
                return None

        def attempt(fallbacks: set[str] | None) -> tuple[str, str | None]:
            try:
                got = observe(build(case, fallbacks), case)
            except Exception as error:
                while error.__cause__ or getattr(error, "inner_exception", None):
                    error = error.__cause__ or error.inner_exception
                return "crash", "".join(traceback.format_exception(error))[-1500:]
            difference = _difference(
                got, want, precise, 0 if case.any_values or randomness.seen else 1 if case.ties else len(want)
            )
            return "wrong" if difference else "right", difference

        verdict, detail = attempt(fallbacks)
        if verdict != "right" and (attempt(None)[0] != "right" or _divides_by_zero(case)):
            return {"case": case.label, "verdict": "skipped", "detail": detail}
    return {"case": case.label, "verdict": verdict, "detail": detail, "fallbacks": sorted(fallbacks)}
