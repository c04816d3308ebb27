"""A strategy's lines run in this module's globals, so that the probe finds `ckpt` as it would in any script."""

from .main import main

main(globals())
