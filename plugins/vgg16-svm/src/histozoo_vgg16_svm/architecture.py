"""The layout of VGG16's five convolution blocks."""

# The number of output channels of each block.
BLOCK_WIDTHS = {1: 64, 2: 128, 3: 256, 4: 512, 5: 512}
# The indices of each block's convolutions in the `features` module of torchvision and timm.
BLOCK_LAYERS = {1: (0, 2), 2: (5, 7), 3: (10, 12, 14), 4: (17, 19, 21), 5: (24, 26, 28)}
# The stride of each block's feature map. Blocks 1 to 3 are average-pooled, since a full-size map needs much memory.
MAP_STRIDES = {1: 8, 2: 8, 3: 8, 4: 8, 5: 16}
