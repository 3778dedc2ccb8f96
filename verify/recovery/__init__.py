"""Find the losses between two snapshot files, and restore them from a backup."""
