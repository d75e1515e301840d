"""A step's tokens times several matrices, such as those for queries, keys and values.

    projection(x, matrices, tokens, in_parts=False) -> float32 [parts, rows, out] for each

`x` is [rows, in], as wide as the matrices are stored. There is one part unless `in_parts` allows
split-K, whose parts the caller must add up.
"""
