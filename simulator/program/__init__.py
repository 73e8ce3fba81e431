"""What a compiler hands to the device: tasks, the work of their kernels, and the tensors that they move."""
