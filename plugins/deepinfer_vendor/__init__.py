"""Adapters to FlashMLA, DeepGEMM, DeepEP, TileKernels and DeepSelect, on NVIDIA and Ascend.

No adapter calls the fused kernels that exist only for SM100: DeepGEMM's `bf16_mega_gate` and
`mega_mhc`, and FlashMLA's attention with RoPE and the cast. The same steps run unfused.
"""
