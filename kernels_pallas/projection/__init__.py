"""A step's tokens times several matrices, such as those for queries, keys and values.

    projection(x, matrices, tokens, in_parts=False, out_dtype=None) -> [parts, rows, out] for each

`x` is [rows, in], padded as the matrices are. There is one part unless `in_parts` allows split-K,
whose partial sums the caller must add up. With no `out_dtype` the results are float32, except that
a GPU's prefill step keeps the dtype of `x`, which halves what it writes.
"""
