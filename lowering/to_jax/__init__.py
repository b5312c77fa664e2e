"""A graph as a JAX function, and that function lowered, compiled or exported."""
