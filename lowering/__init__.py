"""From the tensor IR to JAX and XLA."""
