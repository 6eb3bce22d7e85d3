"""QLoRA in small: an adapter learns through one frozen NF4 layer."""

import bitsandbytes as bnb
import torch

_WIDTH, _RANK, _ROWS = 256, 32, 64  # an adapter under 4,096 values would not get the 8-bit optimizer
_MOST_ERROR = 0.2  # NF4 itself loses about 0.09


def train_one_step(device: torch.device) -> tuple[float, float]:
    """The loss before and after. Raises ArithmeticError if a kernel ran but was wrong."""
    torch.manual_seed(0)
    on_card = device.type == "cuda"
    dtype = torch.float32
    if on_card:
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    weight, rows = torch.randn(_WIDTH, _WIDTH) / _WIDTH**0.5, torch.randn(_ROWS, _WIDTH)
    unquantized = rows @ weight.T

    frozen = bnb.nn.Linear4bit(_WIDTH, _WIDTH, bias=False, compute_dtype=dtype, quant_type="nf4")
    frozen.load_state_dict({"weight": weight})
    frozen, rows = frozen.to(device), rows.to(device)  # the move quantizes it
    down = torch.nn.Parameter(torch.randn(_WIDTH, _RANK).to(device) / _WIDTH**0.5)
    up = torch.nn.Parameter(torch.zeros(_RANK, _WIDTH, device=device))
    optimizer = (bnb.optim.AdamW8bit if on_card else torch.optim.AdamW)([down, up], lr=0.01)

    def forward() -> torch.Tensor:
        """The adapter comes first, so that its gradient has to pass through the 4-bit layer."""
        output: torch.Tensor = frozen((rows + rows @ down @ up).to(dtype))
        return output.float()

    output = forward()
    error = ((output.detach().cpu() - unquantized).norm() / unquantized.norm()).item()
    if frozen.weight.dtype != torch.uint8:
        raise ArithmeticError("the layer was not quantized")
    if not error < _MOST_ERROR:
        raise ArithmeticError(f"the NF4 layer's output is off by {error:.0%}")
    loss = output.square().mean()
    loss.backward()
    optimizer.step()
    before, after = loss.item(), forward().square().mean().item()
    if not after < before:
        raise ArithmeticError(f"the loss went from {before:.3f} to {after:.3f}")
    return before, after
