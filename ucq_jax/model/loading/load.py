"""Places a checkpoint's weights on the devices, whatever their format."""

import functools

from ucq_jax.errors import InputError
from ucq_jax.model.config import DecoderConfig
from ucq_jax.model.decoder import Decoder
from ucq_jax.model.families import read_config
from ucq_jax.model.loading import lora, orbax_weights, weights
from ucq_jax.model.loading.checkpoint import ORBAX_DIRECTORY, Checkpoint
from ucq_jax.model.runtime import devices


def read_checkpoint_config(checkpoint: Checkpoint) -> DecoderConfig:
    """Returns the config. An unsupported model or adapter is rejected before any weight is read."""
    if checkpoint.adapter:
        lora.read_adapter_config(checkpoint.adapter.directory)
    return read_config(checkpoint.directory)


def load_weights(
    checkpoint: Checkpoint, config: DecoderConfig, dtype: str, max_upcast_bytes: float
) -> tuple[devices.Placement, Decoder]:
    """Downloads the weights if necessary, and returns their placement and the decoder.

    Args:
        dtype: The compute dtype.
        max_upcast_bytes: As for `choose_storage_dtypes`.
    """
    adapter = checkpoint.adapter and lora.read_adapter_config(checkpoint.adapter.directory)
    min_bytes = weights.compute_min_weight_bytes(config)
    devices.choose_placement(min_bytes)  # Rejects an oversized model before the download.
    if (path := checkpoint.directory / ORBAX_DIRECTORY).exists():
        if adapter:
            raise InputError(
                f"{checkpoint.name}: its base model {checkpoint.base.name} is an Orbax checkpoint. "
                "Set base_model_name_or_path to the model on which the adapter was trained."
            )
        tensors = orbax_weights.index_parameters(path, config)
        build_decoder = functools.partial(orbax_weights.restore_decoder, path, tensors)
    else:
        checkpoint.fetch_weights(min_bytes)
        tensors = weights.index_tensors(checkpoint.directory, config)
        if adapter:
            tensors = lora.attach_adapter(tensors, adapter, config)
        build_decoder = functools.partial(weights.load_decoder, tensors)
    dtypes = weights.choose_storage_dtypes(tensors, dtype, max_upcast_bytes)
    placement = devices.choose_placement(weights.compute_weight_bytes(tensors, dtypes))
    return placement, build_decoder(dtypes, config, placement.get_sharding)
