"""An LLM inference engine for NVIDIA GPUs, in Python and Triton."""
