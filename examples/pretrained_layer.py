"""Load one MoE layer of a real model, with no framework but NumPy. Needs a download of 2.5 GB."""

import numpy as np

import moe_hal as mh

layer = mh.MoELayer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct", layer=3)
print(layer)

x = np.random.default_rng(0).standard_normal((2, 5, 1024)).astype("bfloat16")
y = layer(x)
print(f"{y.dtype}{list(y.shape)}; the first token used experts {layer.route(x).ids[0]}")
