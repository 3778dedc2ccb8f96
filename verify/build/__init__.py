"""The build: pinned sources to translation units, units to objects, objects to the executable and the cffi module."""
