"""The sparse engine: a bird's-eye network, computed only where a pillar can reach.

Elsewhere a layer's output is its output for an empty scan, the background, which is known once the model is loaded.
`graph` and `heads` turn ONNX into layers, `plan` lays them out as steps, `kernels` run those, and `engine` drives it.
"""

from pillarkit.engine.engine import SparseEngine
from pillarkit.engine.graph import UnsupportedGraphError

__all__ = ["SparseEngine", "UnsupportedGraphError"]
