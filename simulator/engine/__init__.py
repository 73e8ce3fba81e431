"""The discrete-event simulation: streams, cores, signals and pools, on each rank that is unlike the others."""
