# Holds an accumulating loop against one that takes each batch whole. It fails: the loop takes the
# mean of its micro-batches' means. With mean_of_means.fixed it passes.
train: ../examples/bugs/micro_batch_weights.py:mean_of_means
reference: ../examples/bugs/micro_batch_weights.py:ragged_whole
check: accumulation
