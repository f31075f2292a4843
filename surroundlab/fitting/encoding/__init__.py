"""Encoding models: readouts of feature maps, fitted to responses to images."""
