"""Experiments for the phenomena of Sawada & Petrov (2017), and for natural surrounds."""
