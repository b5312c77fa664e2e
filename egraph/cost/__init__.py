"""What each op costs on each target."""
