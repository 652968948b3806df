"""Serialises compiled graphs for PyTorch's `aot_compile`. Loading one skips Dynamo's tracing too."""

import pickle
from collections.abc import Callable
from typing import Any

from castiron.cache.source import own_source
from castiron.cache.store import open_store
from castiron.compat.dynamo import SerializableCallable
from castiron.errors import CastironError
from castiron.jit.calling import Compiled
from castiron.runtime.native import start_build

FORMAT = 1


class AotCallable(SerializableCallable):
    def __init__(self, compiled: Compiled, function: Callable[..., Any]) -> None:
        self._compiled, self._function = compiled, function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def finalize_loading(self, _config: object) -> None:
        """vLLM calls this on whatever it has loaded."""

    @classmethod
    def serialize_compile_artifacts(cls, fn: "AotCallable") -> bytes:
        if not fn._compiled.direct and fn._compiled.entry is None:
            raise CastironError(
                "castiron can't save this function: it calls an operator with an effect, such as the check in "
                "torch.linalg.inv, or PyTorch's compile caches are disabled."
            )
        return pickle.dumps((FORMAT, own_source(), pickle.dumps(fn._compiled)))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "AotCallable":
        *version, contents = pickle.loads(data)
        if version != [FORMAT, own_source()]:
            raise CastironError("This function was saved by another version of castiron. Compile and save it again.")
        start_build(open_store())
        compiled: Compiled = pickle.loads(contents)
        return cls(compiled, compiled.function(None))
