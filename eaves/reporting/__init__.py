"""What a job tells its user: the report, its page, and the dump of every stage."""
