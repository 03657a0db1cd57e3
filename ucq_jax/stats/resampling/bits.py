"""Bitsets of questions, with rank, select and permutation on S bitsets at once.

A batch of bitsets is a [W, S] uint32 array. Question 32 w + b is bit b of word w.
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ucq_jax.stats.arrays import fori_loop, get_array_namespace, get_at

WORD_BITS = 32
ADDER_INPUTS = 7  # The maximum number of bits whose sum has three binary digits.


def count_bits(words: Any) -> Any:
    """Returns the population count of each of `words`, as int32."""
    popcount = np.bitwise_count if get_array_namespace(words) is np else lax.population_count
    return popcount(words).astype(np.int32)


def make_low_mask(num_bits: Any) -> Any:
    """Returns words whose lowest `num_bits` bits are set. `num_bits` is clipped to 0 to 32."""
    return ~(~np.uint32(0) << num_bits.clip(0, WORD_BITS).astype(np.uint32))


def unpack_bits(words: Any, num_questions: int) -> Any:
    """Converts [W, S] `words` to [S, N] bool."""
    xp = get_array_namespace(words)
    as_bytes = words.T.reshape(-1).view(np.uint8).reshape(words.shape[1], -1)
    return xp.unpackbits(as_bytes, axis=1, count=num_questions, bitorder="little").astype(bool)


def transpose_bits(words: Any) -> Any:
    """Transposes each 32 x 32 bit matrix in [W, S] `words`, by swapping blocks of halving size.

    In the result, each run of S / 32 words contains one question's bit from all S bitsets. The
    function is its own inverse.
    """
    chex.assert_is_divisible(words.shape[1], WORD_BITS)
    xp, shape = get_array_namespace(words), words.shape
    for width in 16, 8, 4, 2, 1:
        upper, lower = xp.unstack(words.reshape(-1, 2, width * shape[1] // WORD_BITS), axis=1)
        block_mask = (2**WORD_BITS - 1) // (2**width + 1)  # 0x0000FFFF, ..., 0x55555555
        swapped = ((upper >> width) ^ lower) & block_mask
        words = xp.stack([upper ^ (swapped << width), lower ^ swapped], 1)
    return words.reshape(shape)


def permute_bits(transposed: Any, order: Any) -> Any:
    """Returns the bitsets whose bit i is question `order[i]`, from the output of `transpose_bits`.

    Moving a question copies one row of S / 32 words, where a direct gather would move S bits.
    """
    return transpose_bits(_gather_rows(transposed, order).reshape(-1, transposed.shape[1]))


def build_prefix_counter(transposed: Any, order: Any) -> Callable[[Any], Any]:
    """Returns a function from [A, S] `stop` to the number of `order[:stop]` in each bitset.

    Carry-save adders first sum the bit-sliced rows in groups of seven. That leaves less than half
    as many words to transpose, and is four times as fast as `permute_bits` with `count_before`.

    Args:
        transposed: The output of `transpose_bits`.
        order: Question indices, which may repeat. Its length exceeds every `stop`, and is a
            multiple of `WORD_BITS * ADDER_INPUTS`.
    """
    xp, num_splits = get_array_namespace(transposed), transposed.shape[1]
    rows = _gather_rows(transposed, order.reshape(-1, ADDER_INPUTS).T)
    first_sum, first_carry = _add_bits(*rows[:3])
    second_sum, second_carry = _add_bits(*rows[3:6])
    ones, third_carry = _add_bits(first_sum, second_sum, rows[6])
    planes = xp.stack([ones, *_add_bits(first_carry, second_carry, third_carry)])
    planes = transpose_bits(planes.reshape(-1, num_splits)).reshape(3, -1, num_splits)
    prefix_sums = compute_prefix_sums(_sum_bit_planes(*planes))

    def count_prefix(stop: Any) -> Any:
        group, remainder = xp.divmod(stop, ADDER_INPUTS)
        word, bit = xp.divmod(group, WORD_BITS)
        count = _gather_words(prefix_sums, word)
        count += _sum_bit_planes(
            *(_gather_words(plane, word) & make_low_mask(bit) for plane in planes)
        )
        # The group that contains `stop` is counted one question at a time.
        shift, column = xp.divmod(xp.arange(num_splits, dtype=np.int32), num_splits // WORD_BITS)
        last_group = get_at(rows, np.s_[:, group, column]).astype(np.int32)
        is_before_stop = xp.arange(ADDER_INPUTS)[:, None, None] < remainder
        return count + ((last_group >> shift) & is_before_stop).sum(0, dtype=np.int32)

    return count_prefix


def compute_prefix_sums(counts: Any) -> Any:
    """Returns the exclusive prefix sums of [W, S] `counts` along the first axis."""

    def sum_with_cumsum(counts: Any) -> Any:
        return counts.cumsum(0, dtype=counts.dtype) - counts

    def sum_with_scan(counts: jax.Array) -> jax.Array:  # XLA's cumsum is 5 times slower on a CPU.
        return lax.scan(lambda sums, row: (sums + row, sums), jnp.zeros_like(counts[0]), counts)[1]

    if get_array_namespace(counts) is np:
        return sum_with_cumsum(counts)
    return lax.platform_dependent(counts, cpu=sum_with_scan, default=sum_with_cumsum)


def count_before(words: Any, prefix_sums: Any, stop: Any) -> Any:
    """Returns [A, S]: the number of set bits among the first `stop` bits of each bitset.

    Args:
        prefix_sums: `compute_prefix_sums(count_bits(words))`.
    """
    word = get_array_namespace(words).minimum(stop // WORD_BITS, len(words) - 1)
    return _gather_words(prefix_sums, word) + count_bits(
        _gather_words(words, word) & make_low_mask(stop - WORD_BITS * word)
    )


def select_bit(words: Any, prefix_sums: Any, ranks: Any) -> Any:
    """Returns [A, S]: the index of each bitset's k-th set bit, for `ranks` k from 1.

    `ranks` is [A, 1] or [A, S]. One binary search finds the word, and a second the bit within it.
    """
    xp = get_array_namespace(words)
    zeros = xp.zeros((len(ranks), words.shape[1]), np.int32)
    num_steps = (len(words) - 1).bit_length()
    word = find_last_index(
        lambda word: _gather_words(prefix_sums, word) < ranks, zeros, len(words) - 1, num_steps
    )
    word_value, rank_in_word = _gather_words(words, word), ranks - _gather_words(prefix_sums, word)
    bit = zeros
    for step in 16, 8, 4, 2, 1:
        num_below = count_bits(word_value & make_low_mask(bit + step))
        bit = xp.where(num_below < rank_in_word, bit + step, bit)
    return WORD_BITS * word + bit


def find_last_index(predicate: Callable[[Any], Any], first: Any, last: Any, num_steps: Any) -> Any:
    """Returns the last index in `first` to `last` where `predicate` is true, or else `first`.

    This is a binary search, which requires `last - first < 2 ** num_steps`.
    """
    xp = get_array_namespace(first)

    def advance_index(step: Any, index: Any) -> Any:
        candidate = xp.minimum(index + (1 << (num_steps - 1 - step)), last).astype(index.dtype)
        return xp.where(predicate(candidate), candidate, index)

    return fori_loop(xp, num_steps, advance_index, first)


def _gather_rows(transposed: Any, question_indices: Any) -> Any:
    return get_at(transposed.reshape(-1, transposed.shape[1] // WORD_BITS), question_indices)


def _add_bits(a: Any, b: Any, c: Any) -> tuple[Any, Any]:
    """Returns the sum and the carry of a full adder, for all bits of the words in parallel."""
    return a ^ b ^ c, (a & b) | (c & (a ^ b))


def _sum_bit_planes(ones: Any, twos: Any, fours: Any) -> Any:
    """Returns the sum of the 32 three-bit numbers whose bit planes are these words."""
    return count_bits(ones) + 2 * count_bits(twos) + 4 * count_bits(fours)


def _gather_words(words: Any, index: Any) -> Any:
    if get_array_namespace(words) is np:
        return np.take_along_axis(words, index, 0)
    return jnp.take_along_axis(words, index, 0, mode="promise_in_bounds")
