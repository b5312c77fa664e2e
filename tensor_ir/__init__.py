"""The immutable tensor graph that every other package works on."""
