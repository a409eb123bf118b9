# A correct loop, with every site probed. It passes bit for bit.
train: ../examples/train_gpt.py:train
