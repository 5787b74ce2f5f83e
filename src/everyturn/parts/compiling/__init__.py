"""Functions of tensors as one call: machine code on the CPU, and a CUDA graph on a GPU."""
