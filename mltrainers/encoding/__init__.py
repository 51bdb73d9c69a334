"""Read the columns of a table, infer their encoding in a fit, and encode them as numbers."""
