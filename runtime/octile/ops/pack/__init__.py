"""`pack`, which lays a weight out for the kernels."""
