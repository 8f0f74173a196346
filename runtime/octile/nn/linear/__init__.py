"""Linear layers: frozen in a quantized format, or trainable with FP8 products."""
