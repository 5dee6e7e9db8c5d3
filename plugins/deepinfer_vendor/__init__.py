"""Adapters to FlashMLA, DeepGEMM, DeepEP, TileKernels and DeepSelect, on NVIDIA and Ascend."""
