"""The operands of a problem, and the check that a contender must pass on them."""
