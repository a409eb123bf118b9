# A script as it is: four micro-batches against the whole batch.
train: {script: [../examples/scripts/plain.py, --micro-batches, 4]}
reference: {script: [../examples/scripts/plain.py]}
check: accumulation
