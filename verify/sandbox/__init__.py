"""Run a process in isolation, mediate its network access, and kill its whole process tree."""
