"""The errors that castiron raises."""


class CastironError(RuntimeError):
    """Something that the user can act on. The message says what."""


class SetupError(CastironError):
    """A compiler or a package is missing, or is of a version that doesn't work."""


class FallbackError(CastironError):
    """An operator would run in PyTorch where that isn't allowed."""


class InternalError(CastironError):
    """castiron itself failed."""


class RefusedError(InternalError):
    """A toolchain wouldn't build some `kernels`."""

    kernels: tuple[object, ...] = ()
