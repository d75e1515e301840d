"""`callwright convert`: quantize once, and restart in seconds."""

import argparse
import logging
import os
import signal

from callwright.serve.cli.flags import add_engine_flags, engine_options

logger = logging.getLogger(__name__)


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or a GGUF file")
    parser.add_argument("output", metavar="OUT", help="a new folder, or a gs:// or s3:// path")
    add_engine_flags(parser, ("dtype", "quantize", "text_only", "revision", "mmproj"))


def run_convert(arguments: argparse.Namespace) -> int:
    # The model need not fit an accelerator, and a server may be using the one that is here.
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    from callwright.model.checkpoint.formats.orbax.save import convert
    from callwright.model.checkpoint.storage import Store
    from callwright.serve.engine.runner.deployment import abstract_model, open_checkpoint
    from callwright.serve.engine.runner.limits import check_weights_fit
    from callwright.serve.tokenizer import tokenizer_of

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it clears up
    options = engine_options(arguments)
    source, output = open_checkpoint(arguments.model, options), Store(arguments.output)
    model = abstract_model(source.read_json("config.json"), source.manifest, options, 1)
    tokenizer_of(source)  # without one, the output could not be served
    check_weights_fit(model, jax.devices()[:1])
    try:
        convert(source, model, output)
    except KeyboardInterrupt:
        os._exit(130)  # it has cleared up, and Orbax's threads would go on writing
    logger.info("Converted. Serve it with: callwright serve %s", arguments.output)
    return 0
