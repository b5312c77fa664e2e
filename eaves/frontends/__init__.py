"""The model formats that Eaves reads and writes."""
