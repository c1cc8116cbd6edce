"""FP8 weights in PyTorch: quantising as transformers does, and restoring."""

import torch

Tensors = dict[str, torch.Tensor]

BLOCK = 128
LARGEST = 448.0
SCALE_SUFFIXES = ("_scale_inv", "_scale")


def is_quantized(name: str, tensor: torch.Tensor) -> bool:
    """The layers' matrices, less those that REAX's engine leaves alone."""
    return "layers." in name and tensor.ndim == 2 and "in_proj_a" not in name and "in_proj_b" not in name


def quantize(
    weight: torch.Tensor, rows: int = BLOCK, columns: int = BLOCK
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a multiplier for each block. Blocks at the edges may be smaller."""
    bands = [band.split(columns, dim=1) for band in weight.float().split(rows)]
    largest = torch.tensor([[block.abs().max() for block in band] for band in bands])
    factors = torch.where(largest > 0, LARGEST / largest, 1.0)
    scaled = weight.float() * spread(factors, weight.shape, rows, columns)
    return scaled.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), 1.0 / factors


def restore(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if scales.numel() == 1 or scales.shape == (len(codes), 1):
        return codes.float() * scales.float()
    return codes.float() * spread(scales.float(), codes.shape, BLOCK, BLOCK)


def restore_all(tensors: Tensors) -> Tensors:
    restored = {name: tensor.float() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        for suffix in SCALE_SUFFIXES:
            if name + suffix in tensors:
                restored[name] = restore(tensor, tensors[name + suffix])
    return restored


def spread(by_block: torch.Tensor, shape: torch.Size, rows: int, columns: int) -> torch.Tensor:
    return by_block.repeat_interleave(rows, dim=0).repeat_interleave(columns, dim=1)[: shape[0], : shape[1]]
