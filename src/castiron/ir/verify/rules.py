"""What the three verifiers share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from castiron.ir.dtype import DType
from castiron.ir.graph import Binding
from castiron.ir.index import Atom, Expr, Index, leaves
from castiron.ir.operators import Region

COMBINERS = ("add", "mul", "max", "min")


class Malformed(ValueError):
    """A piece of IR breaks one of its rules, so the stage that made it has a fault."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Malformed(rule)


@contextmanager
def inside(place: Callable[[], str]) -> Iterator[None]:
    """Adds the place to the message of a broken rule."""
    try:
        yield
    except (Malformed, TypeError) as error:  # result_dtype raises the second
        raise Malformed(f"{error}\n  in {place()}") from None


def require_defined(indices: Iterable[Index], known: Collection[Atom]) -> None:
    for index in indices:
        if isinstance(index, bool) or not isinstance(index, int | Expr):
            raise Malformed(f"{index!r} is not an index")
        for leaf in leaves(index):
            if leaf not in known:
                raise Malformed(f"{leaf.key} is used where it isn't defined")


def require_layout(shape: Sequence[Index], strides: Sequence[Index] | None, known: Collection[Atom]) -> None:
    require_defined((*shape, *(strides or ())), known)
    require(strides is None or len(strides) == len(shape), "there must be one stride for each dimension")
    require(all(size >= 0 for size in shape if isinstance(size, int)), "a size is negative")


def require_combiner(op: str | None, dtype: DType, allowed: Collection[str | None] = COMBINERS) -> None:
    require(op in allowed, f"{op!r} can't combine values here")
    require(dtype is not DType.BOOL or op in ("max", "min", None), "bools combine only by max and min")


def bound_symbols(bindings: Sequence[Binding], arguments: int) -> set[Atom]:
    for binding in bindings:
        require(0 <= binding.argument < arguments, f"{binding.symbol} is bound to an argument that doesn't exist")
    return {binding.symbol for binding in bindings}


def require_region(region: Region, arguments: int, returns: int) -> None:
    expected = (1, returns) if region.kind == "loop" else (returns, returns)
    for body, count in zip(region.bodies, expected, strict=True):
        require(body.arguments == arguments, f"a body takes {body.arguments} arguments and is given {arguments}")
        require(len(body.returns) == count, f"a body returns {len(body.returns)} values in place of {count}")
