# pytest collects a config with this ending as a test.
train: test_training_step.py:train
backend: compile
steps: {to: 3}
