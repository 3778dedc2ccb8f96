"""Run a trial's actions and record what the witnesses observe. The checker, not this package, decides the verdict."""
