"""What a job is told: the schema, and the files and flags that fill it."""
