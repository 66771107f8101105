"""Checks of where tensors are made."""

import torch


def on_the_host(function):
    def call(*arguments):
        with torch.device("cpu"):
            return function(*arguments)

    return call
