"""Where a precision mode departs from float32, and which nodes to keep wide so that it does not."""
