"""A Llama written by hand, in the several ways that people write one."""

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.gain, self.eps = nn.Parameter(stock.weight.detach().clone()), stock.variance_epsilon

    def forward(self, x, residual=None):
        x = x if residual is None else x + residual
        wide = x.float()
        y = (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)
        return y * self.gain if residual is None else (y * self.gain, x)


class Turned(nn.Module):
    """Holds its weight as [inputs, outputs]."""

    def __init__(self, weight):
        super().__init__()
        self.kernel = nn.Parameter(weight.T.contiguous())

    def forward(self, x):
        return x @ self.kernel


def linear(weight, turned=False):
    weight = weight.detach().clone()
    if turned:
        return Turned(weight)
    module = nn.Linear(*weight.shape[::-1], bias=False)
    module.weight = nn.Parameter(weight)
    return module


class Attention(nn.Module):
    def __init__(self, stock, ways):
        super().__init__()
        self.ways, self.size = ways, stock.head_dim
        self.theta = stock.config.rope_parameters["rope_theta"]
        q, k, v = (p.weight for p in (stock.q_proj, stock.k_proj, stock.v_proj))
        if "permuted" in ways:
            q, k = (
                w.unflatten(0, (-1, 2, self.size // 2)).transpose(1, 2).flatten(0, 2)
                for w in (q, k)
            )
        if "folded" in ways:
            q = q * self.size**-0.5
        self.widths = [len(q), len(k), len(v)]
        if "fused" in ways:
            self.wqkv = linear(torch.cat([q, k, v]), "turned" in ways)
        else:
            self.wq, self.wk, self.wv = (linear(w, "turned" in ways) for w in (q, k, v))
        self.wo = linear(stock.o_proj.weight, "turned" in ways)

    def rotated(self, x):
        half = self.size // 2
        angles = torch.arange(x.shape[2])[:, None] * self.theta ** (-torch.arange(half) / half)
        cos, sin = angles.cos().to(x), angles.sin().to(x)
        if "interleaved" in self.ways:
            a, b = x[..., ::2], x[..., 1::2]
            return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
        a, b = x[..., :half], x[..., half:]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def forward(self, x):
        fused = "fused" in self.ways
        parts = (
            self.wqkv(x).split(self.widths, -1) if fused else (self.wq(x), self.wk(x), self.wv(x))
        )
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        q, k = (q, k) if "no rope" in self.ways else (self.rotated(q), self.rotated(k))
        scale = 1.0 if {"folded", "unscaled"} & self.ways else None
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, scale=scale)
        return self.wo(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, stock, ways):
        super().__init__()
        self.ways, gate, up = ways, stock.gate_proj.weight, stock.up_proj.weight
        if "fused" in ways:
            self.w13 = linear(torch.stack([gate, up], 1).flatten(0, 1), "turned" in ways)
        elif "split" in ways:
            self.low, self.high = map(linear, gate.chunk(2))
            self.w3 = linear(up)
        elif "bare" in ways:
            self.w1, self.w3 = (nn.Parameter(w.detach().clone()) for w in (gate, up))
        else:
            self.w1, self.w3 = linear(gate, "turned" in ways), linear(up, "turned" in ways)
        down = stock.down_proj.weight.detach().clone()
        self.w2 = nn.Parameter(down) if "bare" in ways else linear(down, "turned" in ways)
        self.act = F.silu

    def forward(self, x):
        if "bare" in self.ways:
            return F.linear(self.act(F.linear(x, self.w1)) * F.linear(x, self.w3), self.w2)
        if "fused" in self.ways:
            gate, up = self.w13(x).unflatten(-1, (-1, 2)).unbind(-1)
        elif "split" in self.ways:
            gate, up = torch.cat([self.low(x), self.high(x)], -1), self.w3(x)
        else:
            gate, up = self.w1(x), self.w3(x)
        return self.w2(self.act(gate) * up)


class Block(nn.Module):
    def __init__(self, stock, ways):
        super().__init__()
        self.norm1, self.norm2 = Norm(stock.input_layernorm), Norm(stock.post_attention_layernorm)
        self.attn, self.ffn = Attention(stock.self_attn, ways), FeedForward(stock.mlp, ways)

    def forward(self, x, residual=None):
        if residual is None:
            x = x + self.attn(self.norm1(x))
            return x + self.ffn(self.norm2(x))
        x, residual = self.norm1(x, residual)
        x, residual = self.norm2(self.attn(x), residual)
        return self.ffn(x), residual


class Port(nn.Module):
    def __init__(self, model, *ways):
        super().__init__()
        self.ways = set(ways)
        self.tokens = nn.Embedding.from_pretrained(model.model.embed_tokens.weight.detach().clone())
        self.layers = nn.ModuleList(Block(layer, self.ways) for layer in model.model.layers)
        self.norm, head = Norm(model.model.norm), model.lm_head.weight
        self.output = linear(F.pad(head, (0, 0, 0, 8)) if "padded" in ways else head)
        self.eval()

    def forward(self, ids):
        x = self.tokens(ids)
        if "residual apart" in self.ways:
            residual = torch.zeros_like(x)
            for layer in self.layers:
                x, residual = layer(x, residual)
            return self.output(self.norm(x, residual)[0])
        for layer in self.layers:
            x = layer(x)
        return self.output(self.norm(x))
