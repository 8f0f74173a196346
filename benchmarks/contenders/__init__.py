"""How each contender runs a problem. A peer's package is imported only when it is needed."""
