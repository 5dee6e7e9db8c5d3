"""Sends the host's numbers to the device."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from deepinfer_core.api import Platform


def upload(platform: Platform, values: ArrayLike, dtype: type[np.generic] = np.int64) -> Tensor:
    return platform.upload(torch.from_numpy(np.ascontiguousarray(values, dtype)))
