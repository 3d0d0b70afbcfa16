"""A model of torch's `native_dropout` on CUDA, after Dropout.cu and cuRAND's Philox generator.

It follows the kernels' loops, and each lane of its arrays is one thread.
"""

import numpy as np
import torch

from gpu.simulated.operators import draw, model

BLOCK_SIZE = 256
UNROLL = 4
_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


def philox4x32_10(counter, key):
    """Each is a list of words: integers, or arrays with a lane for each thread."""
    (x, y, z, w), (k0, k1) = ([np.uint64(word) for word in words] for words in (counter, key))
    for _ in range(10):
        product0, product1 = np.uint64(0xD2511F53) * x, np.uint64(0xCD9E8D57) * z
        high0, high1 = product0 >> _HALF, product1 >> _HALF
        x, y, z, w = high1 ^ y ^ k0, product1 & _LOW, high0 ^ w ^ k1, product0 & _LOW
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & _LOW, (k1 + np.uint64(0xBB67AE85)) & _LOW
    return [x, y, z, w]


def curand_uniform4(seed, subsequences, offset):
    """Yields what each call gives after `curand_init`: four floats for each thread."""
    assert offset % 4 == 0
    calls = offset % 2**64 // 4
    while True:
        counter = [calls % 2**32, calls // 2**32, subsequences, 0]
        words = philox4x32_10(counter, [seed % 2**32, seed % 2**64 // 2**32])
        yield [word.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33) for word in words]
        calls += 1


def vector_size(x):
    is_dense = torch.empty_like(x).stride() == x.stride() or x.is_contiguous()
    if not is_dense:
        return 1
    size = next(n for n in (8, 4, 2, 1) if x.data_ptr() % (n * x.itemsize) == 0)
    size = min(size, 16 // x.itemsize)
    while x.numel() % size:
        size //= 2
    return size


def vectorized_kernel(uniforms, threads, states, size):
    linear_index = threads * size
    while (running := linear_index < len(uniforms)).any():
        # With vectors of 2 the kernel means to keep two floats for its next turn, but never does.
        drawn = [lanes for _ in range((size + 3) // 4) for lanes in next(states)]
        for k in range(size):
            uniforms[linear_index[running] + k] = drawn[k][running]
        linear_index = linear_index + len(threads) * size


def unrolled_kernel(uniforms, threads, states):
    linear_index = threads
    while (linear_index < len(uniforms)).any():
        for k, lanes in enumerate(next(states)):
            index = linear_index + len(threads) * k
            uniforms[index[index < len(uniforms)]] = lanes[index < len(uniforms)]
        linear_index = linear_index + len(threads) * UNROLL


@model("native_dropout")
def native_dropout(x, p, train):
    mask, count = torch.ones_like(x, dtype=torch.bool), x.numel()
    if train is False or not count:
        return x.clone(), mask
    if p == 1:
        return torch.zeros_like(x), ~mask
    facts = torch.cuda.get_device_properties(0)
    resident = facts.multi_processor_count * (facts.max_threads_per_multi_processor // BLOCK_SIZE)
    threads = np.arange(BLOCK_SIZE * min(resident, (count + BLOCK_SIZE - 1) // BLOCK_SIZE))
    seed, offset = draw(((count - 1) // (len(threads) * UNROLL) + 1) * UNROLL)
    states = curand_uniform4(seed, threads, offset)

    uniforms = np.empty(count, np.float32)
    if (size := vector_size(x)) > 1:  # Its index counts through memory.
        vectorized_kernel(uniforms, threads, states, size)
        drawn = torch.from_numpy(uniforms).as_strided(x.shape, x.stride())
    else:  # Its index counts through the elements, last axis first.
        unrolled_kernel(uniforms, threads, states)
        drawn = torch.from_numpy(uniforms).view(x.shape)

    accumulator = torch.float64 if x.dtype == torch.float64 else torch.float32
    keep = torch.tensor(1 - p, dtype=accumulator, device="cpu")
    mask.copy_(drawn.to(accumulator) < keep)
    scale = (1 / keep.double()).to(accumulator)
    return torch.empty_like(x).copy_(x.to(accumulator) * mask * scale), mask
