"""`castiron.explain` and `castiron.verify`: what the compiler did, and whether it is right."""

from castiron.jit.torch_version import check_torch

check_torch()  # before any of these modules imports a private part of it
