"""An update as one graph: C++ on the CPU, and a CUDA graph on a GPU."""
