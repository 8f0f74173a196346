"""From a cast's arguments to its launch: spec, then launch."""
