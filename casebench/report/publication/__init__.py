"""A table for a publication: methods as rows, and each dataset and setting as a group of columns."""
