"""Lists the shapes and weight formats on one device, for the kernels' start-up check."""

from collections.abc import Iterator, Sequence

from callwright.kernels_pallas.checks.workload import Layers, Mlp, Projection, Routing, Workload
from callwright.kernels_pallas.common.weight import Weight
from callwright.model.decoder import Decoder
from callwright.model.layers.linear import Linear, linears_of
from callwright.model.sharding.parameters import local_part
from callwright.model.transformer import Transformer


def workload_of(model: Transformer) -> Workload:
    attention, delta = model.attention, model.delta
    delta_heads = None
    if delta is not None:
        sizes = delta.config.key_size, delta.config.value_size
        delta_heads = delta.key_heads.local, delta.heads.local, *sizes
    return Workload(
        [stack.local_weight for one in linears_of(model).values() for stack in one.stacks],
        attention.heads.local,
        attention.kv_heads.local,
        model.config.head_size,
        model.precision.dtype,
        delta_heads,
        model.precision.has_fp8_cache,
        _layers(model),
    )


def _layers(model: Transformer) -> Layers:
    config, decoders = model.config, [model, *filter(None, [model.drafter])]
    mixers = [mixer for one in decoders for mixer in (one.attention, one.delta) if mixer]
    mlps = [mlp for one in decoders for mlp in (one.experts, one.dense) if mlp]
    dense = (one.dense_projections() for one in mixers + mlps)
    norms = {tuple(local_part(one.matrices).shape[1] for one in each) for each in dense}

    projections = [Projection(one) for mixer in mixers for one in _mixes(mixer.projections)]
    projections += [Projection(one, True) for mixer in mixers for one in _mixes([mixer.output])]
    taken = [linear for mixer in mixers for linear in (*mixer.projections, mixer.output)]
    taken += [linear for mlp in mlps for linear in linears_of(mlp).values()]
    taken += [model.embedding] * (model.head is not None)
    alone = (one for one in linears_of(model).values() if not any(one is t for t in taken))
    projections += [Projection(one) for linear in alone for one in _mixes([linear])]
    return Layers(
        hidden_size=config.hidden_size,
        norms=[] if config.streams else sorted(norms),
        projections=projections,
        mlps=[mlp for one in decoders for mlp in _mlps(one)],
        turned_size=None if config.indexer else config.rotary.size,
        has_query_key_norm=config.query_key_norm,
        has_attention_gate=config.attention_gate,
        taps=config.delta.taps if config.delta else Layers.taps,
        delta_gate=config.delta.gate if config.delta else Layers.delta_gate,
    )


def _mlps(decoder: Decoder) -> Iterator[Mlp]:
    if dense := decoder.dense:
        yield from (Mlp((), weights, None) for weights in _mixes(dense.linears))
    if experts := decoder.experts:
        routing = Routing(
            experts.config.count, experts.config.chosen, experts.config.norm_topk_prob
        )
        yield from (Mlp(weights[:2], weights[2:], routing) for weights in _mixes(experts.linears))


def _mixes(linears: Sequence[Linear]) -> list[list[Weight]]:
    """The weights of these linears, once for each combination of formats that a layer has."""
    layers = range(linears[0].layer_count)
    mixes = sorted({tuple(one.place_of(layer)[0] for one in linears) for layer in layers})
    return [
        [one.stacks[n].local_weight for one, n in zip(linears, mix, strict=True)] for mix in mixes
    ]
