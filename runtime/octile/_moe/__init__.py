"""The expert layer (call, args, launch, in that order), and routing and combining alone."""
