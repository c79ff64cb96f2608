"""The exceptions that Ebbtide raises. Wrong arguments raise ValueError or TypeError instead."""


class Error(RuntimeError):
    """The base of Ebbtide's exceptions."""

    __module__ = "ebbtide"  # which a traceback prints


class BudgetError(Error):
    """The memory budget cannot be met. The message names one that can."""

    __module__ = "ebbtide"


class StorageError(Error):
    """A folder cannot be used, a disk is full, a transfer failed, or stored data is damaged."""

    __module__ = "ebbtide"
