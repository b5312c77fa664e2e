"""The ops that Eaves has CPU kernels of its own for. Each means its expansion, which runs wherever they do not."""

from tensor_ir.ops.kernels import attention, integer, matmul, recurrent, rows

__all__ = ["attention", "integer", "matmul", "recurrent", "rows"]
