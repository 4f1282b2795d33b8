"""A loop for fp16 whose model was switched to bf16. On a card, its scaler has no kernel for that.

python -m guardbit.torch examples/pytorch/scaler_on_bf16.py
"""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).to(device, torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler(device)

for step in range(5):
    x, labels = torch.randn(16, 32, device=device), torch.randint(4, (16,), device=device)
    with torch.autocast(device, torch.bfloat16):
        loss = nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step + 1}: loss {loss.item():.4f}")
