"""How each contender runs a problem: one module each, which lists its entries for a shape."""
