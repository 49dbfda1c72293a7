"""A pool and its batches in the forms of other libraries."""
