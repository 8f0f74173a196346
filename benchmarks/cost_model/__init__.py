"""Tools that measure and refit the dispatcher's cost model. The library never needs them."""
