"""Planning for dims that vary and values that are carried: the buckets, and the sizes to check and to time."""
