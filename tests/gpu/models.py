"""A GPT and a ResNet as people write them, and the steps that train them."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from gpu import simulated


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.qkv(self.first_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.out(y))
        return x + self.dropout(self.down(F.gelu(self.up(self.second_norm(x)))))


class GPT(nn.Module):
    """With 12 layers it has GPT-2's 148 parameters."""

    def __init__(self, words, length, width, heads, layers=12, dropout=0.1):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return F.linear(self.norm(self.blocks(x)), self.words.weight).flatten(0, 1)


def normed_convolution(before, after, size, stride=1):
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.first = normed_convolution(before, after, 3, stride)
        self.second = normed_convolution(after, after, 3)
        self.skip = normed_convolution(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.second(self.first(x).relu_())
        y += self.skip(x)
        return y.relu_()


def resnet(width, classes=10):
    return nn.Sequential(
        normed_convolution(3, width, 3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        Residual(width, width, 1),
        Residual(width, 2 * width, 2),
        Residual(2 * width, 2 * width, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * width, classes),
    )


def train_step(model, optimizer, scaler, dtype, inputs, targets):
    """Autocast is off for float32, and a scaler that is not enabled does nothing."""
    optimizer.zero_grad()
    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
        loss = F.cross_entropy(model(inputs), targets)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()


def counting():
    """Only the simulated device counts. A real one gives None."""
    return simulated.counting() if simulated.is_installed() else contextlib.nullcontext()
