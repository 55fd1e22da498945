"""Lowers 3x3 and 4x4 convolutions to matrix multiplications with Winograd's algorithm, which multiplies less often.

lowering     the pass, which selects the operators to convert to the pixel-major layout
pixel_major  that layout and its elementwise operators
resampling   bilinear upsampling and max pooling in that layout
tiles        extraction of tiles from a feature map, and their transformation
transforms   the Winograd matrices for each kind of convolution
cost_model   the choice of tile size and chunk count for a layer
convolution  a convolution as a Gather and three matrix multiplications
head         a convolution with very few output channels
"""

from cgan_export.rewrites.winograd.lowering import lower_convs

__all__ = ["lower_convs"]
