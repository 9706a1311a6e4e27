"""From a training checkpoint to a model that ONNX Runtime runs."""
