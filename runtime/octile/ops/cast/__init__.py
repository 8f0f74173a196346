"""Casts to and from the quantized formats, alone or after an activation or a norm."""
