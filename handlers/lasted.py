"""TorchServe's entry point for LASTED."""

from synthflag.handlers import base


class LastedHandler(base.DetectorHandler):
    detector = "lasted"
