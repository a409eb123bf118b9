# The same loop with its learning rate in a Python float. It fails at the second replay.
train: ../examples/train_gpt.py:frozen_rate
