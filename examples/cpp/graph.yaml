# The step under an at::cuda::CUDAGraph, against eager.
backend: cuda_graph
device: cuda
