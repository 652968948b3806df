"""Shows what the compiler did."""

from castiron.jit.releases import check_torch

check_torch()  # before any of these modules imports a private part of it
