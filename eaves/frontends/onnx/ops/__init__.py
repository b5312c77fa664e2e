"""The converters, a file per family of ops. Each registers itself when its module is imported, as all are here."""

from importlib import import_module
from pkgutil import iter_modules

from eaves.frontends.onnx.scope import CONVERTERS

__all__ = ["CONVERTERS"]

for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
