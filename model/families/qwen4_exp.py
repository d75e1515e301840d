"""Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections, sparse attention and n-gram embeddings."""

import dataclasses
import itertools
import math

from callwright.model.config import IndexerConfig, ModelConfig, NgramConfig, StreamsConfig
from callwright.model.families.multimodal import multimodal_family
from callwright.model.families.qwen3_5 import read_moe
from callwright.model.families.settings import Settings

_SMALLEST_PAGE = 16


def _read_text(settings: Settings) -> ModelConfig:
    config = read_moe(settings.with_default("partial_rotary_factor", 1), "qwen4_exp")
    assert config.delta is not None
    assert config.experts is not None
    settings.choice("indexer_kv_heads", 1)
    indexer = IndexerConfig(
        heads=settings.count("indexer_n_heads"),
        head_size=settings.count("indexer_head_dim"),
        group_size=settings.count("indexer_compress_ratio"),
        budget=settings.count("indexer_budget"),
    )
    if _SMALLEST_PAGE % indexer.group_size or indexer.budget % indexer.group_size:
        settings.refuse(
            "indexer_compress_ratio", f"a divisor of {_SMALLEST_PAGE} and of the budget"
        )
    gate = settings.choice("output_gate_type", "silu", "sigmoid")
    norm_topk_prob = settings.flag("norm_topk_prob", True)
    count, rank = settings.count("hc_count", 4), settings.count("hc_lowrank", 320)
    return dataclasses.replace(
        config,
        delta=dataclasses.replace(config.delta, gate=gate),
        experts=dataclasses.replace(config.experts, norm_topk_prob=norm_topk_prob),
        indexer=indexer,
        streams=StreamsConfig(count=count, rank=rank),
        ngrams=_read_ngrams(settings, config),
    )


def _read_ngrams(settings: Settings, config: ModelConfig) -> NgramConfig | None:
    if not (numbers := settings.counts("ple_layer_ids")):
        return None
    if not all(number - 1 in config.delta_layers for number in numbers):
        settings.refuse("ple_layer_ids", "linear_attention layers, counted from 1")
    layers = tuple(sorted({number - 1 for number in numbers}))
    longest = settings.count("ngram_size", 3)
    heads_per_length = settings.count("heads_per_ngram", 8)
    # The heads' row counts are consecutive primes, starting from the base size.
    candidates = itertools.count(max(settings.count("ngram_vocab_size_base", 20_000_000), 2))
    primes = (n for n in candidates if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    totals = [sum(itertools.islice(primes, (longest - 1) * heads_per_length)) for _ in layers]
    multiple = settings.count("make_ngram_vocab_size_divisible_by", 128)
    return NgramConfig(
        layers=layers,
        longest=longest,
        heads_per_length=heads_per_length,
        size=settings.count("ple_embed_dim", config.hidden_size),
        taps=settings.count("ple_conv_kernel_size", 4),
        table_rows=tuple(total + -total % multiple for total in totals),
        boundary_token=settings.token("eos_token_id"),
    )


QWEN4_EXP = multimodal_family(_read_text, sections=(11, 11, 10))
