"""The parts of a decoder. Each holds its weights and chooses which kernels to fuse."""
