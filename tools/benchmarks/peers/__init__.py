"""One module a peer. Each has ``write(rows, folder)``, and ``batches(folders, workload, collate, workers)``."""
