"""The `eaves` command. Whatever is slow to import is imported by the command that needs it."""
