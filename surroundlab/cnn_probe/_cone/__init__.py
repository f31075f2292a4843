"""Evaluation of a layer on only its receptive-field cone: graph tracing and convolutions."""
