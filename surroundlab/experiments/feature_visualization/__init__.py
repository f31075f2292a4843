"""Feature visualization: optimizing the images that most suppress or drive a unit."""
