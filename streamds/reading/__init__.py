"""Getting stored rows into memory: decoded blocks, shuffle windows, and reading ahead."""
