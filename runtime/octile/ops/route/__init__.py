"""`route` and `combine`: from chosen experts to a grouped layout, and back."""
