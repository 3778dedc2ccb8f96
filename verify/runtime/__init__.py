"""Facts about el_runtime: builtin names, argument order, node keys and diagnostic variables."""
