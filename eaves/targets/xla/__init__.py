"""The XLA targets: which device a job is for, and what is built for it."""
