"""Observers as models of a lab's table: their responses are tabulated once, then interpolated."""
