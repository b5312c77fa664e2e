"""The op table: one record per op. `tensor_ir.ops.table` has them all."""
