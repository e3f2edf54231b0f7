"""Run the code emitted for a target on a machine that lacks it."""
