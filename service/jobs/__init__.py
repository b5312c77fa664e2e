"""Jobs: their files, their records and the processes that run them."""
