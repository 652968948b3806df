"""Operations that move values between lanes: folds, scans and transposes."""

from collections.abc import Sequence
from dataclasses import replace

from castiron.targets.cpu.values import Code, Held, shuffle


def _split(value: Held) -> list[Held]:
    return [replace(value, parts=(part,)) for part in value.parts]


def _steps(width: int) -> list[int]:
    return [1 << bit for bit in range(width.bit_length() - 1)]


def fold(code: Code, op: str, value: Held) -> Held:
    total, *rest = _split(code.named(value))
    for part in rest:
        total = code.let(code.apply(op, total, part))
    for step in reversed(_steps(total.width)):
        swapped = shuffle(total, total.text, total.text, (lane ^ step for lane in range(total.width)))
        total = code.let(code.apply(op, total, replace(total, parts=(swapped,))))
    return Held(value.dtype, (total.lane(0),))


def scan(code: Code, op: str, value: Held) -> Held:
    done: list[Held] = []
    lanes = range(value.width)
    for part in _split(code.named(value)):
        for step in _steps(value.width):
            earlier = shuffle(part, part.text, part.text, (max(lane - step, 0) for lane in lanes))
            combined = code.apply(op, replace(part, parts=(earlier,)), part).text
            kept = shuffle(part, part.text, combined, (lane + value.width * (lane >= step) for lane in lanes))
            part = code.let(replace(part, parts=(kept,)))
        if done:
            part = code.apply(op, Held(value.dtype, (done[-1].lane(value.width - 1),)), part)
        done.append(part)
    return replace(value, parts=tuple(part.text for part in done))


def transpose(code: Code, rows: Sequence[Held]) -> list[Held]:
    like = rows[0]
    results: list[Held] = []
    for part in range(len(like.parts)):
        blocks = [
            _transpose_block(code, like, [row.parts[part] for row in rows[start : start + like.width]])
            for start in range(0, len(rows), like.width)
        ]
        results += (replace(like, parts=parts) for parts in zip(*blocks, strict=True))
    return results


def _transpose_block(code: Code, like: Held, rows: list[str]) -> list[str]:
    """Interleaves within groups of 16 bytes, then swaps whole groups: each step is one instruction on x86 and Arm."""
    width = like.width
    group = min(width, 16 // max(like.dtype.size, 4))
    lanes = range(width)

    def mixed(a: str, b: str, order: list[int]) -> str:
        return code.let(replace(like, parts=(shuffle(like, a, b, order),))).text

    for _ in _steps(group):
        before, rows = rows, []
        for row in lanes:
            first = row - row % group + row % group // 2
            order = [k - k % group + k % group // 2 + row % 2 * group // 2 + k % 2 * width for k in lanes]
            rows.append(mixed(before[first], before[first + group // 2], order))
    for step in _steps(width)[len(_steps(group)) :]:
        before, rows = rows, []
        for row in lanes:
            order = [(k & ~step) + (row & step) + (width if k & step else 0) for k in lanes]
            rows.append(mixed(before[row & ~step], before[row | step], order))
    return rows
