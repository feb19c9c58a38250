"""The table of dtypes."""

import torch

CPU = torch.device("cpu")

# Every dtype of the installed torch, by a name such as "torch.float32".
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
