"""What the host does: it loads models, binds their inputs, launches them and reads their results."""
