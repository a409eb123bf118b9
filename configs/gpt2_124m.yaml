# GPT-2 124M, batch 8 x 1024, under bf16 autocast. It needs a GPU.
train: ../examples/train_gpt.py:train_124m
backend: cuda_graph
steps: {to: 8}
