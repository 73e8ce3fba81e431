"""The operator API, public as `npulab.ops`: operators are wired freely, and then collected into an immutable graph."""
