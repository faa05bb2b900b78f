"""Strategy 4: swap the module in sys.modules for a copy whose flag is thread-local."""

from types import ModuleType

from .flag_module import NAME, once_loaded, swap
from .local_wrapper import LocalFlag


def patch(rebind_parent: bool = True, own_check: bool = False) -> None:
    flag = LocalFlag()

    class Replacement(ModuleType):
        _is_fx_tracing_flag = property(lambda _: flag.value, lambda _, value: setattr(flag, "value", value))

    def replace(original: ModuleType) -> None:
        copy = Replacement(NAME)
        vars(copy).update(vars(original))
        if own_check:  # go further: also answer the check from the thread-local flag
            vars(copy)["is_fx_symbolic_tracing"] = lambda: flag.value
        swap(copy, rebind_parent)

    once_loaded(replace)
