"""Quantizing a model to 8-bit integers for the sparse engine."""

from pillarkit.quantization.quantize import Quantized, quantize

__all__ = ["Quantized", "quantize"]
