"""Our networks as PyTorch modules."""

import torch
from torch import nn

from engine.models import blueprints as plan


def from_blueprint(model: str, channels: int, image_size: int) -> nn.Sequential:
    network = nn.Sequential()
    probe = torch.zeros(2, channels, image_size, image_size)
    for layer in plan.BLUEPRINTS[model]:
        width = probe.shape[1]
        added: list[nn.Module]
        match layer:
            case plan.Conv(filters, size, stride, padding):
                margin = size // 2 if padding == "SAME" else 0
                added = [nn.Conv2d(width, filters, size, stride, margin), nn.ReLU(inplace=True)]
            case plan.Dense(units, activation):
                after = nn.ReLU() if activation == "relu" else nn.Sigmoid()
                added = [nn.Linear(width, units), after]
            case plan.Dropout(rate):
                added = [nn.Dropout(rate)]
            case plan.Pool():
                added = [nn.MaxPool2d(2)]
            case plan.Norm(momentum, epsilon):
                norm = nn.BatchNorm2d if probe.ndim == 4 else nn.BatchNorm1d
                added = [norm(width, epsilon, 1 - momentum)]
            case plan.Flatten():
                added = [nn.Flatten()]
        network.extend(added)
        probe = nn.Sequential(*added).eval()(probe)
    return network.append(nn.Linear(probe.shape[1], 1)).train()


class Jet(nn.Module):
    """Its whitening is a frozen convolution, which costs the same whether it is fitted or not."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()

        def layer(before: int, after: int, pool: bool = False) -> nn.Sequential:
            conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
            pooling = nn.MaxPool2d(2) if pool else nn.Identity()
            return nn.Sequential(conv, pooling, nn.BatchNorm2d(after), nn.ReLU(inplace=True))

        self.body = nn.Sequential(
            nn.Conv2d(channels, 4 * channels, 2, 2).requires_grad_(False),
            layer(4 * channels, width),
            *(layer(a * width, b * width, pool=True) for a, b in ((1, 2), (2, 4), (4, 6))),
        )
        self.last, self.output = layer(6 * width, 6 * width), nn.Linear(18 * width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.body(x)
        x = x + self.last(x)
        rows, columns = (slice(side // 3, side - side // 3) for side in x.shape[2:])
        pooled = x.mean((2, 3)), x[:, :, rows, columns].mean((2, 3)), x.amax((2, 3))
        return self.output(torch.cat(pooled, 1))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        shapes = (
            [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
            if bottleneck
            else [(inputs, width, 3, stride), (width, width, 3, 1)]
        )
        self.depth = len(shapes)
        for i, (before, after, size, step) in enumerate(shapes, 1):
            self.add_module(f"conv{i}", nn.Conv2d(before, after, size, step, size // 2, bias=False))
            self.add_module(f"bn{i}", nn.BatchNorm2d(after))
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != self.outputs:
            self.downsample.append(nn.Conv2d(inputs, self.outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(self.outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for i in range(1, self.depth + 1):
            y = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(y))
            y = torch.relu_(y if i < self.depth else y + self.downsample(x))
        return y


class ResNet(nn.Module):
    """ResNet-18 or ResNet-50, with timm's parameter names."""

    def __init__(self, model: str, outputs: int) -> None:
        super().__init__()
        bottleneck = model == "resnet50"
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        inputs = 64
        for stage, depth in enumerate((3, 4, 6, 3) if bottleneck else (2, 2, 2, 2)):
            blocks = nn.Sequential()
            for i in range(depth):
                block = _Block(inputs, 64 << stage, 2 if stage and not i else 1, bottleneck)
                blocks.append(block)
                inputs = block.outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(inputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(torch.relu_(self.bn1(self.conv1(x))), 3, 2, 1)
        for stage in range(1, 5):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(x.mean((2, 3)))


class _Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 0.1))


class _TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(width, 1e-6) for _ in range(2))
        self.ls1, self.ls2, self.heads = _Scale(width), _Scale(width), heads
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)}
        )

    def forward(self, x: torch.Tensor, last: bool) -> torch.Tensor:
        qkv = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind()
        if last:  # as in ours, only the class token goes on
            x, queries = x[:, :1], queries[:, :, :1]
        y = nn.functional.scaled_dot_product_attention(queries, keys, values)
        x = x + self.ls1.gamma * self.attn["proj"](y.transpose(1, 2).flatten(2))
        y = nn.functional.gelu(self.mlp["fc1"](self.norm2(x)))
        return x + self.ls2.gamma * self.mlp["fc2"](y)


class ViT(nn.Module):
    """DINOv2-small by default, with timm's parameter names. No outputs gives its features."""

    def __init__(self, side: int, outputs: int = 1, width: int = 384, depth: int = 12) -> None:
        super().__init__()
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, 14, 14)})
        self.cls_token = nn.Parameter(torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + (side // 14) ** 2, width))
        self.blocks = nn.ModuleList(_TransformerBlock(width, 6) for _ in range(depth))
        self.norm = nn.LayerNorm(width, 1e-6)
        self.head = nn.Linear(width, outputs) if outputs else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.patch_embed["proj"](x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], 1) + self.pos_embed
        for block in self.blocks:
            x = block(x, block is self.blocks[-1])
        return self.head(self.norm(x[:, 0]))


class GatedAttention(nn.Module):
    """One bag [tiles, features] to its logit [1]."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.tiles = nn.Sequential(nn.Linear(features, width), nn.ReLU(True), nn.Dropout(0.25))
        self.gates, self.attention = nn.Linear(width, width), nn.Linear(width // 2, 1)
        self.output = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        signal, gate = self.gates(tiles := self.tiles(x)).chunk(2, 1)
        return self.output(self.attention(signal.tanh() * gate.sigmoid())[:, 0].softmax(0) @ tiles)
