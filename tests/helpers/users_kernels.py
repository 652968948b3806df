"""A Triton kernel as a user would write one."""

import triton
import triton.language as tl


@triton.jit
def add_into(total, x, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < count) + tl.load(x + at, at < count), at < count)
