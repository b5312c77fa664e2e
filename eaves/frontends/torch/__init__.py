"""PyTorch in: an `ExportedProgram`, or a `.pt2` archive of one."""
