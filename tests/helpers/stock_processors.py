"""A model's processor as transformers loads it."""

from verbatim.vision import load_processor


def stock_processor(folder):
    return load_processor(folder, {})._processor  # It is transformers' own, less its part for videos.
