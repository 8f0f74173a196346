"""How a frozen layer holds its weight: as a tensor of values, with quantized contents."""
