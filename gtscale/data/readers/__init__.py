"""One module for each format. Each has `read(origin, config, scratch) -> Source`."""
