"""The Triton backend, in float32. Its functions take the arguments of their twins in ``reference``.

Nothing here waits for the device, and no result depends on the order in which programs run.
Loops are ``while`` loops, because the interpreter of Triton 3.6 cannot take a loaded value as a range's bound.
"""

from magna_scale.ops.gpu.diffusion import Diffusion, hop_into_rows
from magna_scale.ops.gpu.softmax import EdgeSoftmax

edge_softmax = EdgeSoftmax.apply
diffuse = Diffusion.apply
hop = hop_into_rows
