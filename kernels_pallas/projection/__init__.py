"""A step's tokens times several matrices, such as those for queries, keys and values.

    projection(x, matrices, tokens, in_parts=False) -> [parts, rows, out] for each

`x` is [rows, in], as wide as the matrices are stored. There is one part unless `in_parts` allows
split-K, whose parts the caller must add up. Results are float32, except that a GPU's prefill keeps
the dtype of `x`, which halves what it writes.
"""
