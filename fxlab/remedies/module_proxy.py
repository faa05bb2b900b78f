"""Strategy 6: swap in a module whose __getattr__ and __setattr__ keep the flag per thread."""

from types import ModuleType

from .flag_module import FLAG, NAME, once_loaded, swap
from .local_wrapper import LocalFlag


def patch(rebind_parent: bool = True, own_check: bool = False) -> None:
    flag = LocalFlag()

    def put_proxy_before(original: ModuleType) -> None:
        class Proxy(ModuleType):
            def __getattr__(self, name: str) -> object:
                if name == "is_fx_symbolic_tracing" and own_check:  # go further: answer the check too
                    return lambda: flag.value
                return flag.value if name == FLAG else getattr(original, name)

            def __setattr__(self, name: str, value: object) -> None:
                if name == FLAG:
                    flag.value = bool(value)
                else:
                    setattr(original, name, value)

        proxy = Proxy(NAME)
        vars(proxy)["__spec__"] = original.__spec__
        swap(proxy, rebind_parent)

    once_loaded(put_proxy_before)
