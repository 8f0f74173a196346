"""The records from which every list of formats, epilogues, activations and families is made.

The runtime imports this on every start, so it needs only the standard library, and leaves out
`families`. stubs/tables.hpp.j2 renders the same records for C++, and holds octile.h to them.
"""
