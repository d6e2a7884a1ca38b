"""TorchServe's entry point for the lightweight CNN."""

from synthflag.handlers import base


class CnnHandler(base.DetectorHandler):
    detector = "cnn"
