"""Self-contained graphs, which need nothing but ONNX Runtime.

Past the first thinning all shapes are fixed, with masks for the unused rows, so that CUDA can replay a run.
"""
