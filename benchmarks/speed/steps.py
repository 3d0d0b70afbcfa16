"""Whole training steps and decoding, as they are run on a GPU."""

import functools
import inspect

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.speed.models import from_transformers
from benchmarks.speed.workload import Workload


class _GptBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, -1, 64))
        mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x)), approximate="tanh"))


class _Gpt(nn.Module):
    def __init__(self, layers: int, width: int, length: int, words: int) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(words, width) * 0.02)
        self.places = nn.Parameter(torch.randn(length, width) * 0.02)
        self.blocks = nn.Sequential(*(_GptBlock(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens):
        x = self.blocks(F.embedding(tokens, self.words) + self.places)
        return F.linear(x, self.words).flatten(0, 1)


def _convolution(before: int, after: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]


class _Bottleneck(nn.Module):
    def __init__(self, before: int, inner: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(*_convolution(before, inner, 1), nn.ReLU()),
            *(*_convolution(inner, inner, 3, stride), nn.ReLU()),
            *_convolution(inner, 4 * inner, 1),
        )
        nn.init.zeros_(self.path[-1].weight)
        changes = before != 4 * inner
        self.skip = nn.Sequential(*_convolution(before, 4 * inner, 1, stride) if changes else [])

    def forward(self, x):
        return F.relu(self.path(x) + self.skip(x))


def _training(model, optimizer, inputs, labels, clips: bool) -> Workload:
    """Thunder gets the whole step, and torch.compile the model with its loss."""

    def loss_of(inputs, labels):
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return F.cross_entropy(model(inputs), labels)

    def train(loss_of, inputs, labels):
        optimizer.zero_grad()
        loss = loss_of(inputs, labels)
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return Workload(
        lambda inputs, labels: train(loss_of, inputs, labels),
        lambda run: run(inputs, labels),
        tolerance=0.01,
        part=loss_of,
        around=lambda compiled: functools.partial(train, compiled),
    )


def gpt_training(
    layers: int = 12, width: int = 768, batch: int = 8, length: int = 512, words: int = 50_257
) -> Workload:
    """GPT-2's smallest size, with clipping and torch's fused AdamW."""
    model, text = _Gpt(layers, width, length, words), torch.randint(words, (batch, length + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return _training(model, optimizer, text[:, :-1].clone(), text[:, 1:].flatten(), clips=True)


def resnet_training(
    depths: tuple[int, ...] = (3, 4, 6, 3), width: int = 64, batch: int = 64, side: int = 224
) -> Workload:
    """ResNet-50 in channels-last layout, with momentum."""
    layers = [*_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    model.to(memory_format=torch.channels_last)
    images = torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return _training(model, optimizer, images, torch.randint(1000, (batch,)), clips=False)


def llama_decoding(
    layers: int = 12, width: int = 2048, words: int = 32_000, tokens: int = 8, room: int = 1024
) -> Workload:
    """A step decodes `tokens` given tokens in bfloat16, one at a time, into a static cache."""
    from transformers import StaticCache

    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(width // 256, 1)}
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": words}
    model = from_transformers("LlamaForCausalLM", num_hidden_layers=layers, **heads, **sizes)
    model.bfloat16().eval()
    cache = StaticCache(config=model.config, max_cache_len=room)
    text, places = torch.randint(words, (tokens, 1, 1)), torch.arange(tokens)[:, None]
    feed = [(token.clone(), place.clone()) for token, place in zip(text, places, strict=True)]
    # Later releases of transformers rename the cache, and keep the position in it.
    takes = inspect.signature(model.forward).parameters
    keywords = {"cache" if "cache" in takes else "past_key_values": cache, "use_cache": True}
    takes_place = "cache_position" in takes

    def decode(token, place):
        position = {"cache_position": place} if takes_place else {}
        return model(token, **keywords, **position).logits

    @torch.no_grad()
    def step(run):
        cache.reset()
        for token, place in feed:
            logits = run(token, place)
        return logits

    step(decode)  # The cache allocates on first use, which a prompt would do.
    return Workload(decode, step, tolerance=0.05)


def bert_inference(
    layers: int = 12, width: int = 768, batch: int = 64, length: int = 256
) -> Workload:
    """BERT's base size in bfloat16."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    model = from_transformers("BertModel", num_attention_heads=width // 64, **sizes)
    text = torch.randint(30_000, (batch, length))
    step = torch.no_grad()(lambda run: run(text)[0])
    return Workload(model.bfloat16().eval(), step, tolerance=0.05)
