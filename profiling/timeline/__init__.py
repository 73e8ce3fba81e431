"""A run drawn against time: as a Chrome trace for Perfetto, and as a picture."""
