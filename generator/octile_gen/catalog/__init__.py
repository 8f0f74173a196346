"""The records from which every list of formats, epilogues and families is made."""
