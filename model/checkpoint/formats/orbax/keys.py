"""The keys under which converted checkpoints store arrays. They never change with the code.

A key is an attribute path with each name looked up in this table. To rename an attribute, map its
new name to its key in `_RENAMED`.
"""

_KEYS = """
    attention attention_norm before_head before_mixer before_mlp bias convolution convolution_norm
    deep_mergers delta dense down embedding experts gate gate_up head indexer key key_norm
    log_forgetting matrices merger mixed mlp_norm ngrams norm output positions query query_key
    query_norm rate router scale scales shared shared_gate shares stacks taps time_step
    time_step_bias up value values vision zero_points
"""
_ADDED_IN_FORMAT_2 = "high_bits minima super_minima super_scales"
_RENAMED = {"qkv": "mixed", "a_log": "log_forgetting", "beta": "rate"}
_KEY_OF_ATTRIBUTE = {key: key for key in (_KEYS + _ADDED_IN_FORMAT_2).split()} | _RENAMED


def format_1_key(path: str) -> str:
    """An attribute that is not in the table raises KeyError, so that no key changes unnoticed."""
    return ".".join(name if name.isdigit() else _KEY_OF_ATTRIBUTE[name] for name in path.split("."))
