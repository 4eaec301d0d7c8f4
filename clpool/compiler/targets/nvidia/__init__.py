"""Tensor cores through inline PTX, with fp16 operands and fp32 accumulators."""
