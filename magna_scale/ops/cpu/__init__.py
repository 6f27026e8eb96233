"""The numba backend. Its functions take the arguments of their twins in ``reference``."""

from magna_scale.ops.cpu.diffusion import Diffusion, hop_into_rows
from magna_scale.ops.cpu.softmax import EdgeSoftmax

edge_softmax = EdgeSoftmax.apply
diffuse = Diffusion.apply
hop = hop_into_rows
