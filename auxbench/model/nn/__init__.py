"""Backbones, layers, image transforms, devices and distributed execution."""
