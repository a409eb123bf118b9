# Two micro-batches against the whole batch.
check: accumulation
device: cpu
steps: {to: 4}
