"""The expert layer, and the casts that train it."""
