"""The ops that Eaves has CPU kernels of its own for. Each means its expansion, which runs wherever they do not."""
