"""The kinds of weights that the tests on a GPU go through."""

# The options of `random_weights` for each kind of weights, and then H and I that fill no tile.
KINDS = {
    "dense": ({}, 656, 336),
    "dense-in_out": ({"layout": "in_out"}, 656, 336),
    "int8": ({"quantization": "int8"}, 656, 336),
    "int8-in_out": ({"quantization": "int8", "layout": "in_out"}, 656, 336),
    "fp8_block": ({"quantization": "fp8_block"}, 656, 336),
    "fp8_block-in_out": ({"quantization": "fp8_block", "layout": "in_out"}, 656, 336),
    "fp8_channel": ({"quantization": "fp8_channel"}, 656, 384),
    "fp8_tensor-in_out": ({"quantization": "fp8_tensor", "layout": "in_out"}, 656, 336),
    "int8-g32": ({"quantization": "int8", "group_size": 32}, 672, 352),
    "int4-g32": ({"quantization": "int4", "group_size": 32}, 672, 352),
    "int4-g128-zeros": ({"quantization": "int4", "zero_point": True}, 640, 384),
    "int4-channel": ({"quantization": "int4", "group_size": None, "zero_point": True}, 672, 352),
    "mxfp4": ({"quantization": "mxfp4"}, 672, 352),
    "nvfp4": ({"quantization": "nvfp4"}, 672, 352),
}
