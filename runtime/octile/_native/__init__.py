"""Finds the library, declares its structs, and prepares and repeats its launches."""
