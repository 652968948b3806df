"""Shows what the compiler did."""

from castiron.jit.backend import check_torch

check_torch()  # before any of these modules imports a private part of it
