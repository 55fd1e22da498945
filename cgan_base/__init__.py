"""Used by every other package: errors, logging, validation, atomic writes, and hardware and dependency checks."""
