"""Why a run took as long as it did: what each task waited for, the critical path, and what is worth fixing."""
