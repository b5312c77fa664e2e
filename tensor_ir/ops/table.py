"""The complete op table. An op registers itself when its module is imported, so this imports them all."""

from importlib import import_module
from pkgutil import walk_packages

from tensor_ir import ops
from tensor_ir.ops.base import OP_TABLE

__all__ = ["OP_TABLE"]

for _module in walk_packages(ops.__path__, f"{ops.__name__}."):
    import_module(_module.name)
