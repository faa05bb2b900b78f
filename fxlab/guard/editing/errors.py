"""The two reasons for which a patch is left out."""


class NotNeeded(Exception):
    """This torch does not have the fault that the patch is for."""


class CannotApply(RuntimeError):
    """This torch's code is not what the patch expects."""
