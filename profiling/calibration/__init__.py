"""Tables of measurements: reading them, predicting them, and fitting a device to them."""
