"""Linear and expert layers on MX and per-channel weights, as each contender runs them."""
