"""From a cast's arguments to its launch: spec, args, launch, in that order."""
