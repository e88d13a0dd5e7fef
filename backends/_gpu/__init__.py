"""The host side of the kernels in csrc/gpu, for any vendor's GPU. It is no backend itself.

A backend gives `kernels.gpu_kernels` a `Runtime`, and any GEMMs of its own for the vendor's matrix cores.
"""
