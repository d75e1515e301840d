"""Chooses the sizes of tensor and expert parallelism for a model and its devices."""

from callwright.model.config import ModelConfig
from callwright.model.errors import MeshError
from callwright.model.sharding.partition import Partition


def choose_partition(
    config: ModelConfig,
    device_count: int,
    *,
    tensor: int | None = None,
    expert: int | None = None,
    use_all: bool = False,
    is_data_parallel: bool = False,
) -> Partition:
    """By default, use as many devices as possible, with the most tensor parallelism that fits.

    If only one size is given, the other is 1. With `use_all`, or with data-parallel attention, it
    takes the remaining devices. The latter by default gives no two devices the same KV head.
    """
    counts = [device_count] if use_all else range(device_count, 0, -1)
    sizes = ((n // t, t) for n in counts for t in range(n, 0, -1) if n % t == 0)
    candidates = (Partition(*one, is_data_parallel) for one in sizes)
    possible = [one for one in candidates if not _obstacle(config, one)]
    if possible and not (tensor or expert):
        uncopied = (one for one in possible if one.tensor <= config.kv_heads)
        return next(uncopied, possible[0]) if is_data_parallel else possible[0]

    rest = max(1, device_count // (tensor or expert or 1)) if use_all or is_data_parallel else 1
    asked = Partition(expert or (rest if tensor else 1), tensor or rest, is_data_parallel)
    if asked in possible:
        return asked
    obstacle = _obstacle(config, asked) or f"it takes {asked.device_count} devices"
    raise MeshError(
        f"{flags_of(asked)} cannot run this model on {device_count} "
        f"device{'s' * (device_count > 1)}: {obstacle}. "
        f"The meshes that can: {'; '.join(map(flags_of, possible)) or 'none'}"
    )


def _obstacle(config: ModelConfig, partition: Partition) -> str | None:
    parts, delta = partition.tensor, config.delta
    own, shared = {"attention": config.heads}, {"KV": config.kv_heads}
    if delta:
        own["DeltaNet"], shared["DeltaNet key"] = delta.heads, delta.key_heads
    for kind, count in (own | shared).items():
        if count % parts and (kind in own or parts % count):
            return f"its {count} {kind} heads do not divide among {parts} devices"
    if partition.is_data_parallel and partition.expert == 1:
        return "data-parallel attention needs at least two tensor-parallel groups"
    if config.experts is None:
        return "it has no experts" if partition.expert > 1 else None
    if config.experts.count % partition.expert:
        return f"its {config.experts.count} experts do not divide among {partition.expert} devices"
    return None


def flags_of(partition: Partition) -> str:
    sizes = f"--tensor-parallel {partition.tensor} --expert-parallel {partition.expert}"
    return sizes + " --data-parallel-attention on" * partition.is_data_parallel
