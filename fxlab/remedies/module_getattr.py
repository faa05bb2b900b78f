"""Strategy 3: serve the flag from a module __getattr__."""

import builtins
from types import ModuleType

from .flag_module import FLAG, once_loaded
from .local_wrapper import LocalFlag


def serve_from_getattr(module: ModuleType) -> None:
    flag = LocalFlag()

    def __getattr__(name: str) -> bool:
        if name == FLAG:
            return flag.value
        raise AttributeError(name)

    del vars(module)[FLAG]
    vars(module)["__getattr__"] = __getattr__
    # The module's own functions never ask __getattr__. Without this they would raise NameError.
    setattr(builtins, FLAG, flag)


def patch() -> None:
    once_loaded(serve_from_getattr)
