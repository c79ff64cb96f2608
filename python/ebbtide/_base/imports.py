"""Waits for the program to import a module."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call it once the module has run, before its importer goes on; or now, if that is past."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._is_asking = name, callback, False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        """Also called by code that only checks whether the module is installed."""
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        loader: Any = spec and spec.loader
        if loader is None:
            return spec
        stock = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            stock(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        loader.exec_module = exec_module
        return spec
