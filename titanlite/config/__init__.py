"""A job's config: the schema, and the files and flags that fill it."""
