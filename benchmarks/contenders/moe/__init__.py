"""How each contender runs a whole expert layer. A peer is imported only when it is prepared."""
