"""Checks that a Graph, a Kernel or a Program is well formed, without running it. Each raises `Malformed` if not."""

from castiron.ir.verify.graph import verify_graph
from castiron.ir.verify.kernel import verify_kernel
from castiron.ir.verify.program import verify_program
from castiron.ir.verify.rules import Malformed

__all__ = ["Malformed", "verify_graph", "verify_kernel", "verify_program"]
