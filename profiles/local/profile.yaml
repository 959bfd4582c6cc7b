# Runs on this machine, as no --profile at all does.
executor: local
