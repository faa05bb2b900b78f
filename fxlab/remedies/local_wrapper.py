"""Strategy 1: put a thread-local object in the flag's place."""

import threading

from .flag_module import FLAG, once_loaded


class LocalFlag(threading.local):
    value = False

    def __bool__(self) -> bool:
        return self.value


def patch() -> None:
    once_loaded(lambda module: setattr(module, FLAG, LocalFlag()))
