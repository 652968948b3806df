"""How the statements for packed weights are spelled in Triton."""

from collections.abc import Iterator

from castiron.ir.index import Var
from castiron.ir.kernel import Deinterleave
from castiron.targets.cuda.indices import shape


def e2m1(words: str, scales: str, number: int) -> str:
    """Decodes two words at once. The assembler shares the first steps between neighbouring codes.

    Those put a byte's two signs and two magnitudes as far apart as they are in a bfloat16, which is then 2**126
    too small. That factor has a multiplication of its own, since beside a large scale it would overflow.
    """
    apart = "shl.b32 s, $1, 8; shl.b32 t, $1, 2;" if number < 2 else "mov.b32 s, $1; shr.u32 t, $1, 6;"
    code = (
        f"{{ .reg .b32 s, t, u; {apart} lop3.b32 t, s, t, 0x88008800, 0xe4; shl.b32 t, t, {4 - number % 2 * 4}; "
        "and.b32 t, t, 0x81c081c0; mov.b32 s, 0x80008000; mov.b32 u, 0x7e807e80; "
        "fma.rn.bf16x2 t, t, u, s; fma.rn.bf16x2 $0, t, $2, s; }"
    )
    return f'tl.inline_asm_elementwise("{code}", "=r,r,r", [{words}, {scales}], tl.bfloat16, True, 2)'


def deinterleave(statement: Deinterleave) -> Iterator[str]:
    """Triton only splits a last dimension of two, so the count becomes several of those."""
    value, results, part = statement.value, statement.results, statement.part
    place, halves = value.lanes.index(statement.lane), [Var(f"/{n}", 2) for n in range(len(results).bit_length() - 1)]
    apart = (
        *value.lanes[:place],
        *((*halves, part) if statement.in_runs else (part, *halves)),
        *value.lanes[place + 1 :],
    )
    order = [apart.index(lane) for lane in (*results[0].lanes, *halves)]
    yield f"{results[0]} = tl.permute(tl.reshape({value}, {shape(apart)}), {order})"
    for step in (1 << n for n in range(len(halves))):
        for n in range(step):
            yield f"{results[n]}, {results[n + step]} = tl.split({results[n]})"
